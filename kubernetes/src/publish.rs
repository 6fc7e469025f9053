//! Keeps the node's ResourceSlices in step with its devices and its store.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allocator_lib::{Allocator, DeviceState, OwnerKind};
use anyhow::{Result, bail};
use futures_util::TryStreamExt;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::api::{DeleteParams, ListParams, PostParams, WatchEvent, WatchParams};
use kube::{Api, Client, Resource, ResourceExt};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::host::Host;
use crate::slices::{self, Offer};
use crate::{DRIVER, ask_api};

/// The least and the most time between two looks at the node, or two rounds of API calls.
const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(10);

/// Runs for ever.
pub(crate) async fn keep_current(host: Arc<Host>, client: Client) {
    let (sender, receiver) = watch::channel(None);
    let publisher = Publisher {
        node: host.node.clone(),
        selector: format!("spec.nodeName={},spec.driver={DRIVER}", host.node),
        slices: Api::all(client.clone()),
        nodes: Api::all(client),
    };
    tokio::join!(keep_surveying(host, sender), publisher.keep_publishing(receiver));
}

/// It polls, as neither a holder's death nor a card's ill health changes any file.
async fn keep_surveying(host: Arc<Host>, sender: watch::Sender<Option<Arc<Offer>>>) {
    let mut known = Vec::new();
    loop {
        let began = Instant::now();
        // What can't be surveyed can't be prepared either.
        let (offer, problems) = (host.with_allocator(|_, allocator| offer(allocator)).await)
            .unwrap_or_else(|error| (Offer::new(), vec![format!("{error:#}")]));
        for problem in problems.iter().filter(|problem| !known.contains(*problem)) {
            log::warn!("devices are withheld: {problem}");
        }
        known = problems;
        if sender.borrow().as_deref() != Some(&offer) {
            sender.send_replace(Some(Arc::new(offer)));
        }
        // A vendor's tool that is slow, or fails slowly, must not run all the time.
        sleep((began.elapsed() * 20).clamp(MIN_PAUSE, MAX_PAUSE)).await;
    }
}

/// What pods may have, and why any pool is left out.
fn offer(allocator: &Allocator) -> Result<(Offer, Vec<String>)> {
    let status = allocator.status()?;
    // The scheduler keeps its own count of what it has allocated, so that stays in the slices.
    let ours: BTreeSet<_> = (status.leases.iter())
        .filter(|lease| lease.kind == OwnerKind::Kubernetes)
        .map(|lease| &lease.owner)
        .collect();
    let sound = status.pools.iter().filter(|pool| pool.error.is_none());
    let mut offer: Offer = sound.map(|pool| (pool.name.clone(), Vec::new())).collect();
    for device in &status.devices {
        if let Some(devices) = offer.get_mut(&device.pool)
            && device.healthy
            && !device.on_demand
            && device.mark.is_none()
            && device.holders.iter().all(|holder| ours.contains(holder))
            && !matches!(device.state, DeviceState::Kept | DeviceState::Occupied)
        {
            devices.push(slices::describe(device));
        }
    }
    Ok((offer, status.pools.iter().filter_map(|pool| pool.error.clone()).collect()))
}

struct Publisher {
    node: String,
    selector: String,
    slices: Api<ResourceSlice>,
    nodes: Api<Node>,
}

impl Publisher {
    async fn keep_publishing(&self, mut offers: watch::Receiver<Option<Arc<Offer>>>) {
        let mut pause = MIN_PAUSE;
        loop {
            match self.round(&mut offers).await {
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
    async fn round(&self, offers: &mut watch::Receiver<Option<Arc<Offer>>>) -> Result<()> {
        let offer = offers.wait_for(Option::is_some).await?.clone().unwrap_or_default();
        let version = ask_api(self.publish(&offer)).await?;
        sleep(MIN_PAUSE).await;
        tokio::select! {
            changed = offers.changed() => Ok(changed?),
            changed = self.change_after(&version) => changed,
        }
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
