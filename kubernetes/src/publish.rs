//! Keeps the node's ResourceSlices in step with its devices and its store.

use std::pin::pin;
use std::sync::Arc;

use anyhow::{Result, bail};
use futures_util::TryStreamExt;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::api::{DeleteParams, ListParams, PostParams, WatchEvent, WatchParams};
use kube::{Api, Client, Resource, ResourceExt};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::capacity::{self, Room, Stock, Support, Survey};
use crate::host::Host;
use crate::slices::{self, Offer};
use crate::survey::{MAX_PAUSE, MIN_PAUSE, keep_surveying};
use crate::{DRIVER, ask_api};

type Surveys = watch::Receiver<Option<Arc<Survey>>>;

/// Runs for ever.
pub(crate) async fn keep_current(host: Arc<Host>, client: Client) {
    let (sender, receiver) = watch::channel(None);
    let publisher = Publisher {
        node: host.node.clone(),
        selector: format!("spec.nodeName={},spec.driver={DRIVER}", host.node),
        slices: Api::all(client.clone()),
        nodes: Api::all(client.clone()),
        client,
    };
    tokio::join!(keep_surveying(host, sender), publisher.keep_publishing(receiver));
}

struct Publisher {
    node: String,
    selector: String,
    slices: Api<ResourceSlice>,
    nodes: Api<Node>,
    client: Client,
}

impl Publisher {
    async fn keep_publishing(&self, mut surveys: Surveys) {
        let mut pause = MIN_PAUSE;
        loop {
            match self.round(&mut surveys).await {
                Ok(()) => pause = MIN_PAUSE,
                Err(error) => {
                    log::warn!("cannot publish the devices, and will try again: {error:#}");
                    sleep(pause).await;
                    pause = (pause * 2).min(MAX_PAUSE);
                }
            }
        }
    }

    /// Publishes the offer, and returns when it or the slices may have changed. A kubelet deletes
    /// the slices whenever it starts.
    async fn round(&self, surveys: &mut Surveys) -> Result<()> {
        let survey = surveys.wait_for(Option::is_some).await?.clone().unwrap_or_default();
        let offer = capacity::offer(&survey, ask_api(self.support(&survey)).await?);
        let version = ask_api(self.publish(&offer)).await?;
        sleep(MIN_PAUSE).await;
        tokio::select! {
            changed = surveys.changed() => Ok(changed?),
            changed = self.change_after(&version) => changed,
        }
    }

    /// Finds out by a dry run, where it matters. It does so each time, since clusters are upgraded.
    async fn support(&self, survey: &Survey) -> kube::Result<Support> {
        let mut stocks = survey.iter().flat_map(|(pool, all)| all.iter().map(move |it| (pool, it)));
        let Some((pool, stock)) = stocks.find(|(_, stock)| stock.can_be_shared()) else {
            return Ok(Support::Off);
        };
        let room = Room { slots: 2, memory: 0 };
        let sample = Stock { whole: room, for_pods: room, ..stock.clone() }.offered(Support::Full);
        let offer = Offer::from([(pool.clone(), Vec::from_iter(sample))]);
        let mut trial = slices::writes(&self.node, &offer, Vec::new()).put.remove(0);
        trial.metadata.name = Some(format!("trial.{DRIVER}"));
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        let kept = self.slices.create(&dry_run, &trial).await?.spec.devices.unwrap_or_default();
        if kept.iter().all(|device| device.allow_multiple_allocations.is_none()) {
            return Ok(Support::Off);
        }
        let version = self.client.apiserver_version().await?.git_version;
        Ok(if version.starts_with("v1.34.") { Support::ByPosition } else { Support::Full })
    }

    /// Returns the version at which the slices were read.
    async fn publish(&self, offer: &Offer) -> kube::Result<String> {
        let published = self.slices.list(&ListParams::default().fields(&self.selector)).await?;
        let writes = slices::writes(&self.node, offer, published.items);
        if !writes.put.is_empty() {
            // As their owner, the node takes the slices with it when it is deleted.
            let owner = self.nodes.get_metadata(&self.node).await?.controller_owner_ref(&());
            for mut slice in writes.put {
                slice.metadata.owner_references = Some(owner.iter().cloned().collect());
                let (name, options) = (slice.name_any(), PostParams::default());
                match slice.resource_version() {
                    Some(_) => self.slices.replace(&name, &options, &slice).await?,
                    None => self.slices.create(&options, &slice).await?,
                };
                log::info!(
                    "published {name}: {} offered",
                    slice.spec.devices.iter().flatten().count()
                );
            }
        }
        for name in writes.delete {
            self.slices.delete(&name, &DeleteParams::default()).await?;
            log::info!("deleted {name}");
        }
        Ok(published.metadata.resource_version.unwrap_or_default())
    }

    /// Returns at the first change, or when the server ends the watch.
    async fn change_after(&self, version: &str) -> Result<()> {
        let options = WatchParams::default().fields(&self.selector).disable_bookmarks();
        let events = ask_api(self.slices.watch_metadata(&options, version)).await?;
        match pin!(events).try_next().await? {
            Some(WatchEvent::Error(status)) => bail!("the watch failed: {}", status.message),
            _ => Ok(()),
        }
    }
}
