//! What the storm's people do, and how often. Nearly every request waits, and so must be served
//! unless a kill lands in it.

use std::process::Stdio;
use std::time::{Duration, Instant};

use super::call::Victim::{BrokersWorkers, Program};
use super::call::{End, devlease};
use super::holder::{Ask, Way};
use super::{Worker, saw};

/// The first of the host's three ordinary users.
const ANN: u32 = 62000;

/// In the pool `fpga`.
const CARDS: u32 = 6;

impl Worker<'_> {
    pub(super) fn story(&mut self) {
        match self.below(400) {
            0 => self.overstay("for=1s", Duration::from_secs(1), "overdue holders ended"),
            1..12 => self.overstay("priority=low", Duration::ZERO, "low holders ended"),
            12..20 => self.book(),
            20..28 => {
                let mut status = devlease(None, &["status"]);
                status.stdout(Stdio::null());
                self.run("root's status", status, &[Program]).is_done();
            }
            28..88 => {
                let nothing = Ask { request: String::new(), ip: "", count: 0, may_lose: false };
                self.visit(Way::Wrapper, &nothing);
            }
            88..118 => {
                self.move_out();
                self.move_in();
            }
            118..230 => self.visit_crowd(),
            _ => {
                let (way, ask) = (self.way(), self.any_ask());
                self.visit(way, &ask);
            }
        }
    }

    pub(super) fn way(&mut self) -> Way {
        match self.below(32) {
            0..21 => Way::Wrapper,
            21..26 => Way::Hooks,
            26..28 => Way::Precreate,
            28 => Way::Command(None),
            _ => Way::Command(Some(ANN + self.below(3))),
        }
    }

    fn any_ask(&mut self) -> Ask {
        match self.below(10) {
            0..4 => self.ask("fpga", 1),
            4 => self.ask("fpga=2", 2),
            5 => self.ask("cam,fpga", 2),
            6..8 => self.ask("cam", 1),
            _ => self.ask("cam,shared", 1),
        }
    }

    /// Any claim on FPGAs comes last, and gets an IP.
    pub(super) fn ask(&mut self, claims: &str, count: u32) -> Ask {
        let ip = if self.one_in(2) { "vadd" } else { "gzip" };
        let mut request = format!("{claims},wait=2m");
        if ["fpga", "lab", "farm"].iter().any(|pool| claims.contains(pool)) {
            request += &format!(",ip={ip}");
        }
        Ask { request, ip, count, may_lose: false }
    }

    /// One whole life of a holder. Returns whether its workload ran.
    fn visit(&mut self, way: Way, ask: &Ask) -> bool {
        let mut holder = self.begin(way, ask);
        let has_run = holder.nodes.is_some();
        self.watch(&mut holder);
        self.finish(holder);
        if has_run {
            saw("workloads");
        }
        has_run
    }

    fn visit_crowd(&mut self) {
        let (pool, count) = (self.storm.crowd.pool, 1 + u32::from(self.one_in(4)));
        let (way, ask) = (self.way(), self.ask(&format!("{pool}={count}"), count));
        if self.visit(way, &ask) {
            self.note_crowded_grant();
        }
    }

    /// A holder that would stay for ever, on `terms` that let a waiter end it after `time`.
    fn overstay(&mut self, terms: &str, time: Duration, outcome: &str) {
        let card = format!("fpga,id=c{}", self.below(CARDS));
        let ask = Ask { may_lose: true, ..self.ask(&format!("{card},{terms}"), 1) };
        let (way, began) = (self.way(), Instant::now());
        let mut holder = self.begin(way, &ask);
        self.watch(&mut holder);
        if holder.nodes.is_some() {
            // A waiter that is killed leaves the ending to the next.
            let (rival, way) = (self.ask(&card, 1), self.way());
            while !self.visit(way, &rival) {}
            assert!(
                began.elapsed() >= time || holder.was_hit(),
                "{card} was taken before its time"
            );
            saw(outcome);
        }
        self.finish(holder);
    }

    /// Books this worker's card in `lab`. Only the booker gets it, until the booking is cancelled.
    fn book(&mut self) {
        // devlease answers with the name in lower case.
        let (card, name) = (format!("lab,id=l{}", self.index), self.new_name().to_lowercase());
        let booker = (!self.one_in(3)).then_some(ANN);
        let stranger = Way::Command(Some(ANN + 1));
        let request = format!("{card},for=1h");
        self.insist(booker, &["book", &request, "--at=now", "--name", &name], &name);

        let mut early = Ask { may_lose: true, ..self.ask(&card, 1) };
        early.request = early.request.replace("wait=2m", "wait=0s");
        assert!(!self.visit(stranger, &early), "a stranger has got the card of booking {name}");
        let own = self.ask(&format!("{card},booking={name}"), 1);
        while !self.visit(Way::Command(booker), &own) {}

        self.insist(booker, &["unbook", &name], &name);
        let late = self.ask(&card, 1);
        self.visit(stranger, &late);
        saw("bookings kept");
    }

    /// Repeats a command about the booking `name` until it is answered. It may be refused only if
    /// an attempt that was cut short has done the work.
    fn insist(&mut self, user: Option<u32>, args: &[&str], name: &str) {
        // The worker of a killed user would go on, and might land at any later time.
        let (who, victim) =
            if user.is_some() { ("user's", BrokersWorkers) } else { ("root's", Program) };
        for attempt in 0.. {
            let mut command = devlease(user, args);
            command.stdout(Stdio::null());
            match self.run(&format!("{who} {}", args[0]), command, &[victim]) {
                End::Failed(report) if attempt > 0 && report.contains(name) => return,
                end if end.is_done() => return,
                _ => {}
            }
        }
    }
}
