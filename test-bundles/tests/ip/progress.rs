//! What the person sees who waits for a load.

use std::fs;
use std::process::Command;

use test_bundles::{
    Docker, Generation, Host, IMAGE, Job, Podman, Run, Runtime, Way, assert_mentions, program,
    wait_until,
};

use crate::cards::Cards;
use crate::load::bench;
use crate::load_containers::precreate;

/// A loader that says how far it is, waits, and then fails on the designs `bad` and `aes`.
const TALKATIVE: &str = r#"printf 'Erase \033[32mDONE\033[0m\nLoad: 40%%' >&2; pause
    case $design in bad | aes) printf '\rLoad: 41%%\n\033[31mCRC error\033[0m\n' >&2; exit 1; esac"#;

/// Waits until `shown` has the loader's words, while that is still at work.
fn watch(cards: &Cards, job: &mut Job, shown: fn(&Job) -> String) {
    wait_until("the progress shows", || {
        shown(job).contains("devlease: fpga:c0: Load: 40%") || !job.is_running()
    });
    assert_mentions(&shown(job), &["fpga:c0: loading ", "fpga:c0: Erase DONE", "Load: 40%"]);
    assert!(job.is_running());
    cards.resume();
    job.wait();
    fs::remove_file(cards.path("cards/resume")).unwrap();
}

#[test]
fn a_shell_sees_the_loaders_words_as_they_come_and_its_error() {
    let cards = bench(1, "");
    let (ann, _broker) = (cards.person("ann"), cards.serve());
    cards.quirk(TALKATIVE);
    for mut command in [
        cards.devlease(&["run", "fpga,ip=aes", "--", "true"]),
        ann.run(&["fpga", "--ip=../build/bad.bin"], "true"),
        ann.run(&["fpga,ip=vadd"], "true"),
        ann.run(&["fpga"], "devlease load ../build/bad.bin"),
    ] {
        let mut job = command.job();
        watch(&cards, &mut job, Job::stderr);
        let outcome = job.wait();
        assert_eq!(outcome.stdout, "");
        if !outcome.status.success() {
            assert_mentions(&outcome.stderr, &["Erase DONE | Load: 41% | CRC error"]);
        }
    }
    assert_eq!(cards.loads(), "c0=aes c0=bad c0=vadd c0=bad");
}

type Engine<'a> = &'a dyn Fn(&[&str]) -> Command;

/// `command` on a terminal of its own.
fn on_terminal(cards: &Cards, command: &Command) -> Job {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let line: Vec<_> = words.map(|word| format!("'{}'", word.to_str().unwrap())).collect();
    let mut script = cards.command("script");
    script.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    script.args(["-qefc", &line.join(" "), "/dev/null"]).job()
}

#[test]
fn an_engines_client_sees_them_on_its_terminal_and_the_containers_log_does_not() {
    let cards = bench(1, "");
    cards.quirk(TALKATIVE);
    let docker = Docker::with_wrapper(&cards, Generation::Old);
    let podman = Podman::new(&cards, Generation::Old);
    let wrapper = format!("--runtime={}", program("devlease-runtime").display());
    let parent = format!("--cgroup-parent=/{}", cards.name());
    let hooks = precreate(&cards);
    let (docker, podman) =
        (|args: &[&str]| docker.command(args), |args: &[&str]| podman.command(args));
    let ways: [(Engine<'_>, &str); 3] =
        [(&docker, "--runtime=devlease"), (&podman, &wrapper), (&podman, &hooks)];
    for (engine, way) in ways {
        let name = cards.id("job");
        for (ip, end) in [("vadd", "at work"), ("aes", "Load: 41% | CRC error")] {
            let options = format!("run --network=none {parent} {way} --name={name}-{ip}");
            let request = format!("--env=DEVLEASE_REQUEST=fpga,ip={ip}");
            let mut run = engine(&Vec::from_iter(options.split(' ')));
            let mut job = on_terminal(&cards, run.args([&request, IMAGE, "echo", "at work"]));
            watch(&cards, &mut job, Job::stdout);
            assert_mentions(&job.stdout(), &[end]);
        }
        let log = engine(&["logs", &format!("{name}-vadd")]).outcome();
        assert_eq!(log.stdout + &log.stderr, "at work\n");
    }
}

#[test]
fn an_error_gets_through_where_a_hooks_output_is_dropped_and_there_is_no_terminal() {
    let cards = Cards::on(Host::on(Runtime { name: "crun", ..Runtime::default() }), 1, "");
    cards.quirk("echo CRC error >&2; exit 1");
    let refusal = cards.runtime().refusal(&Way::Prestart.bundle(&cards, "fpga,ip=vadd", "true"));
    assert_eq!(refusal.matches("CRC error").count(), 1, "{refusal}");

    let options = ["--env=DEVLEASE_REQUEST=fpga,ip=vadd", &precreate(&cards)];
    let refusal = Podman::new(&cards, Generation::Old).run(&options, "true").fails();
    assert_eq!(refusal.matches("CRC error").count(), 1, "{refusal}");
}
