//! Who gets which device, and what is asked before that.

use super::*;
use crate::model::{Condition, ReleaseCause};

#[test]
fn whole_queue_is_decided_at_once_and_no_device_is_granted_twice() {
    let mut host = Host::new(4);
    host.hold("holder", 3);
    [("a", "gpu=2"), ("b", "gpu"), ("c", "gpu"), ("d", "gpu=5")]
        .into_iter()
        .for_each(|(name, it)| host.queue(name, it));
    assert_eq!(host.decisions(), ["01", "2", "wait Later", "refuse Never"]);
}

#[test]
fn only_as_much_is_kept_as_each_claim_of_a_waiter_needs() {
    let mut host = Host::new(4);
    host.hold("holder", 0);
    host.queue("picky", "gpu,id=0,gpu");
    assert_eq!(host.ask("new", "gpu=2"), "23");
    assert_eq!(host.ask("new", "gpu=3"), "refuse Later");
}

#[test]
fn waiter_that_is_absent_keeps_its_place_and_nothing_else() {
    let mut host = Host::new(1);
    ["stopped", "next"].into_iter().for_each(|name| host.queue(name, "gpu"));
    host.holders.absent.push(id("stopped"));
    assert_eq!(host.decisions(), ["absent", "0"]);
    host.holders.absent.clear();
    assert_eq!(host.decisions(), ["0", "wait Later"]);
}

#[test]
fn only_the_head_of_the_queue_watches_the_holder() {
    let mut host = Host::new(1);
    host.hold("holder", 0);
    ["a", "b", "c"].into_iter().for_each(|name| host.queue(name, "gpu"));
    let watched = |(_, decision): &(_, Decision<'_>)| {
        let Decision::Wait(wait) = decision else { panic!("it must wait") };
        let leases = wait.leases.iter().map(|it| &it.owner);
        leases.chain(wait.waiters.iter().map(|it| &it.owner)).map(|it| it.id.clone()).collect()
    };
    let all: Vec<String> = schedule(&host.snapshot(None)).decisions.iter().map(watched).collect();
    assert_eq!(all, ["holder", "a", "b"]);
}

#[test]
fn holders_whose_end_would_not_help_are_not_watched() {
    let watched = |host: &Host| {
        host.first_wait(|it| Vec::from_iter(it.leases.iter().map(|it| it.owner.id.clone())))
    };
    let mut host = Host::new(2);
    host.lease("own", "gpu,user=ann", &[0]);
    host.lease("other", "gpu,user=bob", &[1]);
    host.queue("next", "gpu,user=ann");
    assert_eq!(watched(&host), ["own", "other"]);
    host.pool.policy.max_per_user = Some(1);
    assert_eq!(watched(&host), ["own"]);

    host.pool.policy.max_per_user = None;
    host.cordon(Some("0"));
    assert_eq!(watched(&host), ["other"]);
}

#[test]
fn holders_are_checked_before_a_refusal_and_not_before_a_plain_grant() {
    let mut host = Host::new(2);
    host.hold("holder", 0);
    let unchecked = |text| {
        let (waiter, choices) = (request("new", text), Choices::new());
        let snapshot = Snapshot { holders: None, ..host.snapshot(Some((&waiter, &choices))) };
        words(&schedule(&snapshot).take_last())
    };
    assert_eq!(unchecked("gpu"), "1");
    assert!(unchecked("gpu=2").starts_with("Holders"));
}

#[test]
fn dead_holders_clean_up_is_waited_for_only_if_its_device_is_needed() {
    let mut host = Host::new(3);
    host.hold("dead", 0);
    host.holders.dead.push(id("dead"));
    assert_eq!(host.ask("new", "gpu=2"), "12");
    assert!(host.ask("new", "gpu=3").starts_with("CleanUp"));
}

#[test]
fn free_devices_are_inspected_before_a_grant_and_those_in_use_passed_over() {
    let mut host = Host::new(3);
    host.pool.needs_inspection = true;
    assert_eq!(host.ask("new", "gpu"), "Inspect { pool: 0, devices: [0, 1, 2] }");
    for (index, fault, pids) in
        [(0, None, vec![7]), (1, Some("lost".into()), vec![]), (2, None, vec![])]
    {
        let id = host.device(index).id.clone();
        host.pool.conditions.insert(index, Condition { id, fault, pids: Some(pids) });
    }
    assert_eq!([host.ask("new", "gpu"), host.ask("new", "gpu=2")], ["2", "refuse Later"]);
}

#[test]
fn device_is_held_under_any_name_and_by_whoever_has_its_numbers() {
    let mut host = Host::new(3);
    host.hold("holder", 0);
    (host.device(0).id, host.device(0).nodes) = ("link".parse().unwrap(), vec!["/dev/link".into()]);
    assert_eq!(host.ask("new", "gpu=3"), "refuse Later");

    let mut host = Host::new(3);
    host.hold("holder", 0);
    (host.pool.numbers[0], host.pool.numbers[1]) = (vec![number(9)], vec![number(0)]);
    assert_eq!(host.ask("new", "gpu"), "2");
}

#[test]
fn all_counts_a_device_that_is_held_and_looks_unhealthy() {
    let mut host = Host::new(3);
    host.device(0).set_unhealthy("busy");
    assert_eq!(host.ask("new", "gpu=all"), "12");
    host.hold("holder", 0);
    assert_eq!(host.ask("new", "gpu=all"), "refuse Later");
}

#[test]
fn container_that_comes_back_gets_its_device_and_goes_ahead_of_the_queue_if_it_is_awaited() {
    for (kept_until, expected) in [(None, "refuse Later"), (Some(2 * NOW), "1")] {
        let mut host = Host::new(2);
        let mut lease = host.hold("back", 1);
        lease.begin_release(None, ReleaseCause::Returned);
        host.state.ledger.remove(&lease, kept_until, NOW);
        assert_eq!(host.ask("back", "gpu"), "1");
        host.queue("large", "gpu=2");
        assert_eq!(host.ask("back", "gpu"), expected);
    }
}

#[test]
fn vendor_is_asked_to_choose_once_even_if_a_container_gets_its_former_device() {
    let mut host = Host::new(2);
    host.pool.capabilities.chooses = true;
    let mut lease = host.hold("back", 1);
    lease.begin_release(None, ReleaseCause::Returned);
    host.state.ledger.remove(&lease, None, NOW);
    assert!(host.ask("back", "gpu").starts_with("Choose"));
    let choices = Choices::from([(0, vec!["0".parse().unwrap()])]);
    for (name, expected) in [("back", "1"), ("new", "0")] {
        let waiter = request(name, "gpu");
        let decision = schedule(&host.snapshot(Some((&waiter, &choices)))).take_last();
        assert_eq!(words(&decision), expected);
    }
}

#[test]
fn requests_with_no_user_share_one_cap() {
    let mut host = Host::new(3);
    host.pool.policy.max_per_user = Some(1);
    host.hold("holder", 0);
    assert_eq!([host.ask("new", "gpu"), host.ask("new", "gpu,user=a")], ["refuse Later", "1"]);
}

#[test]
fn model_matches_by_whole_words_unless_it_is_a_pattern_or_a_whole_name() {
    let models = [
        "NVIDIA H100 80GB HBM3",
        "NVIDIA A100-SXM4-40GB",
        "NVIDIA A10",
        "GeForce RTX 4090",
        "cam",
        "cam pro",
    ];
    let mut host = Host::new(models.len());
    models.into_iter().enumerate().for_each(|(at, it)| host.device(at).model = Some(it.into()));
    for (model, expected) in [
        ("h100", "0"),
        ("A10", "2"),
        ("a100 40gb", "1"),
        ("rtx4090", "3"),
        ("nvidia", "012"),
        ("*a10*", "12"),
        ("cam", "4"),
        ("h10", "refuse Never"),
        ("-", "refuse Never"),
    ] {
        assert_eq!(host.ask("new", &format!("gpu=all,model={model}")), expected, "{model}");
    }
}

#[test]
fn board_matches_as_an_ips_part_does_or_by_the_words_of_a_shell() {
    let boards = ["xc7a35tcpg236-1", "XC7A35T", "xc7a100t", "xc6slx45", "xilinx_u250_gen3x16_4_1"];
    let mut host = Host::new(boards.len() + 1);
    boards.into_iter().enumerate().for_each(|(at, it)| host.device(at).board = Some(it.into()));
    for (board, expected) in [
        ("xc7a35t", "01"),
        ("7A35T", "01"),
        ("xc7a35tcsg324", "1"),
        ("U250", "4"),
        ("xilinx_u250_gen3x16_4_1", "4"),
        ("xc6slx4", "refuse Never"),
        ("u25", "refuse Never"),
        ("xc", "refuse Never"),
    ] {
        assert_eq!(host.ask("new", &format!("gpu=all,board={board}")), expected, "{board}");
    }
}

#[test]
fn a_profile_matches_only_as_a_whole() {
    let mut host = Host::new(3);
    host.device(1).profile = Some("1g.10gb+me".into());
    host.device(2).profile = Some("1g.10gb".into());
    assert_eq!(host.ask("new", "gpu=all,mig=1G.10GB"), "2");
    assert_eq!(host.ask("new", "gpu,mig=1g"), "refuse Never");
}
