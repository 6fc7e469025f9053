//! Runs docs/guides/fpga-ci.md, with its own files and commands, on a simulated board.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use test_bundles::{Run, assert_mentions, wait_until};

use crate::chip::{Chip, ECP5};
use crate::machine::{Machine, assert_in_order};
use crate::{jtag, synthesis};

const GUIDE: &str = include_str!("../../../docs/guides/fpga-ci.md");

/// The command in a Lattice bitstream that the four bytes of its USERCODE follow.
const USERCODE: &[u8] = b"\xc2\x80\0\0";

/// Makes the board's UART a terminal that answers as the guide's design would, if the chip runs a
/// build of it. That lasts until the result is dropped.
fn connect_uart(machine: &Machine, chip: Chip) -> mpsc::Sender<()> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut board = File::from(openpt(flags).unwrap());
    unlockpt(&board).unwrap();
    let terminal = ptsname(&board, Vec::new()).unwrap().into_string().unwrap();
    fs::set_permissions(&terminal, Permissions::from_mode(0o666)).unwrap();
    machine.link("/dev/ttyUSB37", terminal);
    let (power, powered) = mpsc::channel();
    thread::spawn(move || {
        // A read fails while nobody has the terminal open.
        while powered.recv_timeout(Duration::from_millis(20)) == Err(RecvTimeoutError::Timeout) {
            while board.read_exact(&mut [0]).is_ok() {
                let state = chip.state();
                let command = state.bitstream.windows(8).rfind(|it| it.starts_with(USERCODE));
                if let Some(command) = command.filter(|_| state.done()) {
                    board.write_all(&[b'0' + command[7]]).unwrap();
                }
            }
        }
    });
    power
}

#[test]
fn a_ci_job_builds_a_bitstream_queues_loads_it_talks_to_its_uart_and_gives_the_board_back() {
    let blocks = GUIDE.split("```").skip(1).step_by(2).map(|it| it.split_once('\n').unwrap().1);
    let [config, design, pins, test, build, run] = Vec::from_iter(blocks)[..] else {
        panic!("the guide has other blocks than this test runs");
    };
    let Some(machine) = jtag::machine("") else { return };
    let host = &machine.host;
    let Some(()) = synthesis::install(host) else { return };
    fs::remove_dir_all(machine.path("/sys/bus/usb/devices/1-1")).unwrap();
    host.configure(&format!("sysroot = {:?}\n{config}", machine.path("/")));
    let chip = Chip::attach(&machine, ECP5);
    let _uart = connect_uart(&machine, chip.clone());
    let (runner, ann) = (host.person("runner").in_group("ci", 7000), host.person("ann"));
    let _broker = host.serve();

    for (name, text) in [("top.v", design), ("top.lpf", pins), ("test.sh", test)] {
        host.write(runner.home().join(name), text);
    }
    runner.shell(&format!("set -e; {build}")).ok();

    let mut before = ann.holder("bench", "fpga");
    let mut job = runner.shell(run).job();
    wait_until("the job queues", || host.status()["waiting"][0]["user"] == "runner");
    assert_eq!(chip.state().loads, 0);
    before.signal(Signal::TERM);
    let answers = ["fpga:210319A1 answers \"1\"", "fpga:210319A1 answers \"2\""];
    assert_in_order(&job.wait().ok(), &[answers[0], "holds top-2.bit", answers[1]]);
    assert_eq!(chip.state().loads, 2);
    assert_eq!(machine.devices(&["state"]), ["free"]);

    // The wrong build fails the job, and the board goes back all the same.
    let outcome = runner.shell(&run.replace("top-1", "top-2")).outcome();
    assert_eq!(outcome.stdout.trim_end(), answers[1]);
    outcome.fails();
    assert_eq!(machine.devices(&["state"]), ["free"]);

    runner.shell("sed s/-45F-/-85F-/ top-1.bit >large.bit").ok();
    let _after = ann.holder("bench", "fpga");
    let refusal = runner.shell(&run.replace("top-1", "large")).outcome().fails();
    assert_mentions(&refusal, &["built for LFE5UM5G-85F"]);
}
