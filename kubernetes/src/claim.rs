//! Reads from a ResourceClaim what the scheduler chose, and what each device must hold.

use std::collections::BTreeMap;

use allocator_lib::IpId;
use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::resource::v1::{
    CapacityRequirements, DeviceAllocationResult, DeviceRequestAllocationResult, ResourceClaim,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::capacity::{MEMORY, SLOTS};
use crate::parameters::Parameters;
use crate::{DRIVER, names, quantity};

/// One device of a claim, named as in the slices.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Choice {
    /// The request that it serves, as a container refers to it.
    pub(crate) request: String,
    pub(crate) pool: String,
    pub(crate) device: String,
    pub(crate) ip: Option<IpId>,
    pub(crate) share: Option<Share>,
}

/// What the scheduler has counted for a sharer.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Share {
    pub(crate) memory: u64,
    /// Whether the claim has asked for that memory, and so is held to it.
    pub(crate) is_named: bool,
}

/// Whether the claim has any of this node's devices.
pub(crate) fn is_on(claim: &ResourceClaim, node: &str) -> bool {
    let prefix = names::pool_prefix(node);
    allocation(claim).into_iter().flat_map(ours).any(|result| result.pool.starts_with(&prefix))
}

pub(crate) fn choices(claim: &ResourceClaim) -> Result<Vec<Choice>> {
    let allocation = allocation(claim).context("the scheduler has not allocated it")?;
    let choice = |result: &DeviceRequestAllocationResult| {
        // The alternative that `firstAvailable` chose is written `request/alternative`.
        let request = result.request.split('/').next().unwrap_or_default();
        ensure!(
            result.admin_access != Some(true),
            "request {request:?} asks for adminAccess, but devlease gives a device only to \
             its holders. Take adminAccess out of the claim"
        );
        Ok(Choice {
            request: request.to_owned(),
            pool: result.pool.clone(),
            device: result.device.clone(),
            ip: ip_for(allocation, [request, &result.request])?,
            share: share_for(claim, result)?,
        })
    };
    let mut choices = Vec::<Choice>::new();
    for next in ours(allocation).map(choice) {
        let next = next?;
        // A lease has a device only once, with one share and one limit.
        ensure!(
            choices.iter().all(|it| (&it.pool, &it.device) != (&next.pool, &next.device)),
            "the scheduler has given it the device {} twice. Add the constraint \
             distinctAttribute: {DRIVER}/id to the claim, or use a claim for each share",
            next.device
        );
        choices.push(next);
    }
    Ok(choices)
}

/// A request shares if it names `slots`, and the scheduler has counted them.
fn share_for(
    claim: &ResourceClaim,
    result: &DeviceRequestAllocationResult,
) -> Result<Option<Share>> {
    let asked = asked(claim, &result.request).and_then(|it| it.requests.as_ref());
    let (Some(_), Some(_)) = (amount(asked, SLOTS), &result.share_id) else { return Ok(None) };
    let consumed = |name| amount(result.consumed_capacity.as_ref(), name);
    ensure!(
        consumed(SLOTS).and_then(quantity::read) == Some(1),
        "request {:?} can have only one of a device's slots. Ask for {SLOTS}: 1 and its {MEMORY}, \
         or leave {SLOTS} out for the whole device",
        result.request
    );
    let memory = consumed(MEMORY).map_or(Some(0), quantity::read);
    let memory = memory.context("its memory is not a whole number of bytes")?;
    Ok(Some(Share { memory, is_named: amount(asked, MEMORY).is_some() }))
}

/// The capacity that `request` or `request/alternative` asks for.
fn asked<'c>(claim: &'c ResourceClaim, name: &str) -> Option<&'c CapacityRequirements> {
    let (name, alternative) = name.split_once('/').unwrap_or((name, ""));
    let mut requests = claim.spec.devices.as_ref()?.requests.iter().flatten();
    let request = requests.find(|request| request.name == name)?;
    match request.first_available.iter().flatten().find(|it| it.name == alternative) {
        Some(alternative) => alternative.capacity.as_ref(),
        None => request.exactly.as_ref()?.capacity.as_ref(),
    }
}

/// A name with no domain is in the driver's.
fn amount<'c>(all: Option<&'c BTreeMap<String, Quantity>>, name: &str) -> Option<&'c Quantity> {
    all?.get(name).or_else(|| all?.get(&format!("{DRIVER}/{name}")))
}

fn allocation(claim: &ResourceClaim) -> Option<&DeviceAllocationResult> {
    claim.status.as_ref()?.allocation.as_ref()?.devices.as_ref()
}

fn ours(all: &DeviceAllocationResult) -> impl Iterator<Item = &DeviceRequestAllocationResult> {
    all.results.iter().flatten().filter(|result| result.driver == DRIVER)
}

/// The claim's parameters win over the class's, and its later ones over its earlier.
fn ip_for(allocation: &DeviceAllocationResult, request: [&str; 2]) -> Result<Option<IpId>> {
    let (mut of_class, mut of_claim) = (None, None);
    for config in allocation.config.iter().flatten() {
        let scope = config.requests.as_deref().unwrap_or_default();
        let applies = scope.is_empty() || scope.iter().any(|name| request.contains(&name.as_str()));
        let Some(opaque) = config.opaque.as_ref().filter(|it| applies && it.driver == DRIVER)
        else {
            continue;
        };
        let source = if config.source == "FromClass" { "DeviceClass" } else { "claim" };
        let parameters = Parameters::parse(&opaque.parameters.0)
            .with_context(|| format!("bad parameters in the {source}"))?;
        let Some(ip) = parameters.ip else { continue };
        if source == "claim" {
            of_claim = Some(ip);
        } else if let Some(other) = of_class.replace(ip.clone()).filter(|other| *other != ip) {
            // Before 1.34.2, the scheduler gave every class's parameters to every request.
            bail!("its classes name both {other} and {ip}. Use one claim for each class");
        }
    }
    Ok(of_claim.or(of_class))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn claim(requests: &[&str], config: Value) -> ResourceClaim {
        let result = |it| json!({"request": it, "driver": DRIVER, "pool": "n/p", "device": it});
        let mut results: Vec<_> = requests.iter().map(result).collect();
        results.push(json!({"request": "nic", "driver": "other", "pool": "m/p", "device": "d"}));
        let devices = json!({"results": results, "config": config});
        serde_json::from_value(json!({"spec": {}, "status": {"allocation": {"devices": devices}}}))
            .unwrap()
    }

    fn ip(source: &str, requests: &[&str], ip: &str) -> Value {
        let opaque = json!({"driver": DRIVER, "parameters": {"ip": ip}});
        json!({"source": source, "requests": requests, "opaque": opaque})
    }

    fn summary(claim: &ResourceClaim) -> Vec<String> {
        let line =
            |it: Choice| format!("{}={}", it.request, it.ip.as_ref().map_or("", IpId::as_str));
        choices(claim).unwrap().into_iter().map(line).collect()
    }

    #[test]
    fn the_claim_wins_over_the_class_in_any_order() {
        let config = json!([ip("FromClaim", &["a"], "mine"), ip("FromClass", &[], "default")]);
        assert_eq!(summary(&claim(&["a", "b"], config)), ["a=mine", "b=default"]);
    }

    #[test]
    fn an_alternative_gets_its_own_parameters_and_its_request_s() {
        let config = json!([ip("FromClaim", &["a"], "whole"), ip("FromClaim", &["b/x"], "part")]);
        assert_eq!(summary(&claim(&["a/x", "b/x", "b/y"], config)), ["a=whole", "b=part", "b="]);
    }

    #[test]
    fn other_drivers_devices_and_parameters_are_passed_over() {
        let opaque = json!({"driver": "other", "parameters": {"speed": 1}});
        let claim = claim(&["a"], json!([{"source": "FromClaim", "opaque": opaque}]));
        assert_eq!(summary(&claim), ["a="]);
        assert!(is_on(&claim, "n") && !is_on(&claim, "m"));
    }

    #[test]
    fn bad_parameters_are_traced_to_the_class() {
        let error = choices(&claim(&["a"], json!([ip("FromClass", &[], "a b")]))).unwrap_err();
        assert!(format!("{error:#}").starts_with("bad parameters in the DeviceClass: \"a b\""));
    }

    #[test]
    fn two_classes_ip_for_one_request_is_refused_not_guessed() {
        let config = json!([ip("FromClass", &[], "vadd"), ip("FromClass", &[], "gzip")]);
        let error = choices(&claim(&["a", "b"], config)).unwrap_err();
        assert!(error.to_string().contains("both vadd and gzip"));
    }

    /// A claim whose requests, each with what it asks for and consumes, have all got one device.
    fn sharing(requests: &[(&str, Value, [&str; 2])]) -> Result<Vec<Choice>> {
        let (mut specs, mut results) = (Vec::new(), Vec::new());
        for (name, asked, [slots, memory]) in requests {
            let spec =
                json!({"name": "x", "deviceClassName": "c", "capacity": {"requests": asked}});
            specs.push(match name.split_once('/') {
                Some((name, _)) => json!({"name": name, "firstAvailable": [spec]}),
                None => json!({"name": name, "exactly": spec}),
            });
            results.push(json!({
                "request": name, "driver": DRIVER, "pool": "n/p", "device": "d", "shareID": "s",
                "consumedCapacity": {"slots": slots, "memory": memory},
            }));
        }
        let status = json!({"allocation": {"devices": {"results": results}}});
        let claim = json!({"spec": {"devices": {"requests": specs}}, "status": status});
        choices(&serde_json::from_value(claim).unwrap())
    }

    #[test]
    fn only_a_request_that_names_slots_shares() {
        let share = |asked, consumed| sharing(&[("a/x", asked, consumed)]).unwrap()[0].share;
        let of = |memory, is_named| Some(Share { memory, is_named });
        assert_eq!(share(json!({"memory": "1Ki"}), ["4", "1Ki"]), None);
        assert_eq!(share(json!({"slots": "1"}), ["1", "2Ki"]), of(2048, false));
        assert_eq!(share(json!({"slots": "1", "memory": "1k"}), ["1", "1k"]), of(1000, true));
    }

    #[test]
    fn several_slots_of_one_device_for_one_claim_are_refused() {
        let request = |name, slots| (name, json!({"slots": slots}), [slots, "20"]);
        let refusal = |requests: &[_]| sharing(requests).unwrap_err().to_string();
        assert!(refusal(&[request("a", "2")]).contains("only one of a device's slots"));
        for second in ["a", "b"] {
            assert!(
                refusal(&[request("a", "1"), request(second, "1")]).contains("distinctAttribute")
            );
        }
    }

    #[test]
    fn admin_access_is_refused() {
        let mut value = json!(claim(&["a"], json!([])));
        value["status"]["allocation"]["devices"]["results"][0]["adminAccess"] = json!(true);
        let error = choices(&serde_json::from_value(value).unwrap()).unwrap_err();
        assert!(error.to_string().contains("adminAccess"));
    }
}
