//! The life of a claim on this node: prepare, unprepare, and the sweep for a missed unprepare.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::{Api, Client};

use crate::claim::{self, Choice};
use crate::host::Host;
use crate::jobs::{Jobs, Kind, Outcome};
use crate::messages::{ClaimRef, Device};
use crate::{ask_api, leases};

/// The kubelet gives up on a call after 45 seconds. An answer before that can say why.
const PATIENCE: Duration = Duration::from_secs(40);

const SWEEP_EVERY: Duration = Duration::from_secs(10);

pub(crate) struct Driver {
    host: Arc<Host>,
    client: Client,
    jobs: Jobs,
}

impl Driver {
    pub(crate) fn new(host: Arc<Host>, client: Client) -> Self {
        Self { host, client, jobs: Jobs::default() }
    }

    pub(crate) async fn prepare(&self, claim: &ClaimRef) -> Outcome {
        let work = prepare(self.host.clone(), self.client.clone(), claim.clone());
        let outcome = self.jobs.run(&claim.uid, Kind::Prepare, PATIENCE, work).await;
        let slow = "its devices are still being programmed. The pod starts when that is done";
        (outcome.unwrap_or_else(|| Err(slow.into())))
            .inspect_err(|error| log::warn!("{claim} is not prepared: {error}"))
    }

    pub(crate) async fn unprepare(&self, claim: &ClaimRef) -> Outcome {
        self.release(claim, unprepare(self.host.clone(), claim.uid.clone())).await
    }

    async fn release(
        &self,
        claim: &ClaimRef,
        work: impl Future<Output = Result<Vec<Device>>> + Send + 'static,
    ) -> Outcome {
        let outcome = self.jobs.run(&claim.uid, Kind::Release, PATIENCE, work).await;
        let slow = "its devices are still being programmed or cleaned up";
        (outcome.unwrap_or_else(|| Err(slow.into())))
            .inspect_err(|error| log::warn!("{claim} is not released: {error}"))
    }

    /// Runs for ever.
    pub(crate) async fn keep_sweeping(&self) {
        loop {
            if let Err(error) = self.sweep().await {
                log::warn!("cannot look for claims that have gone: {error:#}");
            }
            tokio::time::sleep(SWEEP_EVERY).await;
        }
    }

    /// Releases the claims that the API server says have gone or moved. One that a container is
    /// using is not asked about: a pod that is deleted by force runs until the kubelet stops it.
    async fn sweep(&self) -> Result<()> {
        let idle = self.host.with_allocator(|_, allocator| leases::idle(allocator)).await?;
        for claim in idle {
            let (host, client, gone) = (self.host.clone(), self.client.clone(), claim.clone());
            // Asked within the job, so that no prepare comes between the answer and the release.
            let work = async move {
                match fetch(client, &gone).await? {
                    Some(found) if claim::is_on(&found, &host.node) => Ok(Vec::new()),
                    _ => unprepare(host, gone.uid).await,
                }
            };
            // A failure is logged, and left to the next sweep.
            let _ = self.release(&claim, work).await;
        }
        Ok(())
    }
}

async fn unprepare(host: Arc<Host>, uid: String) -> Result<Vec<Device>> {
    host.with_allocator(move |host, allocator| leases::unprepare(host, allocator, &uid)).await?;
    Ok(Vec::new())
}

async fn prepare(host: Arc<Host>, client: Client, claim: ClaimRef) -> Result<Vec<Device>> {
    let found = fetch(client, &claim).await?.context("the claim no longer exists")?;
    let choices = claim::choices(&found)?;
    let device = |(choice, id): (Choice, String)| Device {
        request_names: vec![choice.request],
        pool_name: choice.pool,
        device_name: choice.device,
        cdi_device_ids: vec![id],
    };
    host.with_allocator(move |host, allocator| {
        let ids = leases::prepare(host, allocator, &claim, &choices)?;
        Ok(choices.into_iter().zip(ids).map(device).collect())
    })
    .await
}

/// The claim, unless it has been deleted or replaced by another of its name.
async fn fetch(client: Client, claim: &ClaimRef) -> Result<Option<ResourceClaim>> {
    let api = Api::<ResourceClaim>::namespaced(client, &claim.namespace);
    let found = ask_api(api.get_opt(&claim.name)).await;
    let found = found.with_context(|| format!("cannot read {claim}"))?;
    Ok(found.filter(|found| found.metadata.uid.as_ref() == Some(&claim.uid)))
}
