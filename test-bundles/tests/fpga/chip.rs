//! A simulated FPGA that the real openFPGALoader drives, through a Xilinx Virtual Cable on the test
//! host's own loopback.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::os::linux::net::TcpStreamExt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::machine::Machine;

/// What a kind of chip answers to.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub(crate) idcode: u32,
    pub(crate) ir_length: usize,
    /// The instruction that drops the design.
    pub(crate) erase: u32,
    /// The instruction after which data is a bitstream.
    pub(crate) configure: u32,
}

/// An LFE5UM5G-45F.
pub(crate) const ECP5: Part =
    Part { idcode: 0x8111_2043, ir_length: 8, erase: 0x0e, configure: 0x7a };

/// The sixteen states of IEEE 1149.1, each with the next for TMS low and high.
#[derive(Clone, Copy, PartialEq)]
enum Tap {
    Reset,
    Idle,
    Select(Register),
    Capture(Register),
    Shift(Register),
    Exit1(Register),
    Pause(Register),
    Exit2(Register),
    Update(Register),
}

#[derive(Clone, Copy, PartialEq)]
enum Register {
    Data,
    Instruction,
}

impl Tap {
    fn next(self, tms: bool) -> Self {
        let next = match self {
            Self::Reset => [Self::Idle, Self::Reset],
            Self::Idle | Self::Update(_) => [Self::Idle, Self::Select(Register::Data)],
            Self::Select(it @ Register::Data) => {
                [Self::Capture(it), Self::Select(Register::Instruction)]
            }
            Self::Select(it) => [Self::Capture(it), Self::Reset],
            Self::Capture(it) | Self::Shift(it) => [Self::Shift(it), Self::Exit1(it)],
            Self::Exit1(it) => [Self::Pause(it), Self::Update(it)],
            Self::Pause(it) => [Self::Pause(it), Self::Exit2(it)],
            Self::Exit2(it) => [Self::Shift(it), Self::Update(it)],
        };
        next[usize::from(tms)]
    }
}

pub(crate) struct State {
    part: Part,
    tap: Tap,
    instruction: Option<u32>,
    /// The bits of the scan that is under way.
    scanned: Vec<bool>,
    /// The bitstream that it was last sent.
    pub(crate) bitstream: Vec<u8>,
    /// How many it was sent.
    pub(crate) loads: usize,
    /// Whether it finds fault with every bitstream.
    pub(crate) rejects: bool,
    /// Whether a Lattice chip is open for configuration.
    enabled: bool,
    /// Whether it has restarted, and so runs the design in its flash.
    pub(crate) restarted: bool,
}

/// Lattice's instructions, and the places of two flags in its status.
const READ_ID: Option<u32> = Some(0xe0);
const READ_STATUS: Option<u32> = Some(0x3c);
const ENABLE: Option<u32> = Some(0xc6);
const DISABLE: Option<u32> = Some(0x26);
const REFRESH: Option<u32> = Some(0x79);
const DONE: usize = 8;
const ENABLED: usize = 9;

/// The last command of a Lattice bitstream, which raises DONE, and the padding after it.
const PROGRAM_DONE: &[u8] = b"\x5e\0\0\0\xff\xff\xff\xff";

/// Altera's CHECK_STATUS, and the place of CONF_DONE on a 10CL025.
const CHECK_STATUS: Option<u32> = Some(4);
const CONF_DONE: usize = 286;

impl State {
    /// Whether it has a design. Padding alone is none, nor is the start of a Lattice bitstream.
    pub(crate) fn done(&self) -> bool {
        let whole = match self.part.ir_length {
            8 => self.restarted || self.bitstream.ends_with(PROGRAM_DONE),
            _ => self.bitstream.iter().any(|byte| *byte != 0xff),
        };
        whole && !self.rejects
    }

    fn clock(&mut self, tms: bool, tdi: bool) -> bool {
        let at = self.scanned.len();
        let tdo = match (self.tap, self.instruction) {
            (Tap::Shift(Register::Instruction), _) => at == 0 || at == 4 || at == 5 && self.done(),
            (Tap::Shift(_), None | READ_ID) => at >= 32 || self.part.idcode >> at & 1 == 1,
            (Tap::Shift(_), CHECK_STATUS) => at == CONF_DONE && self.done(),
            (Tap::Shift(_), READ_STATUS) => {
                at == DONE && self.done() || at == ENABLED && self.enabled
            }
            _ => false,
        };
        match self.tap {
            Tap::Reset => self.instruction = None,
            Tap::Capture(_) => self.scanned.clear(),
            Tap::Shift(_) => self.scanned.push(tdi),
            Tap::Update(register) => self.update(register),
            _ => {}
        }
        self.tap = self.tap.next(tms);
        tdo
    }

    fn update(&mut self, register: Register) {
        let Part { ir_length, erase, configure, .. } = self.part;
        if register == Register::Instruction {
            let bits = self.scanned.iter().rev().take(ir_length);
            self.instruction = Some(bits.fold(0, |sum, bit| sum << 1 | u32::from(*bit)));
            if [Some(erase), REFRESH].contains(&self.instruction) {
                self.bitstream.clear();
                self.restarted = self.instruction == REFRESH;
            } else if [ENABLE, DISABLE].contains(&self.instruction) {
                self.enabled = self.instruction == ENABLE;
            }
        } else if self.instruction == Some(configure) {
            // A few words to a Xilinx part only ask for one of its registers.
            if ir_length == 6 && self.scanned.len() < 512 {
                return;
            }
            let byte = |bits: &[bool]| bits.iter().fold(0, |sum, bit| sum << 1 | u8::from(*bit));
            self.bitstream = self.scanned.chunks_exact(8).map(byte).collect();
            self.loads += 1;
        }
    }
}

#[derive(Clone)]
pub(crate) struct Chip(Arc<Mutex<State>>);

impl Chip {
    /// Puts a chip behind the machine's loader, in place of the USB probe that it is told to use.
    pub(crate) fn attach(machine: &Machine, part: Part) -> Self {
        let network =
            File::open(machine.host.inside("/").parent().unwrap().join("ns/net")).unwrap();
        let listen = move || {
            move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            TcpListener::bind("127.0.0.1:0").unwrap()
        };
        let listener = thread::spawn(listen).join().unwrap();
        let port = listener.local_addr().unwrap().port();
        let cable = format!("--cable xvc-client --ip 127.0.0.1 --port {port} --freq 10000");
        let script = format!("shift 4; exec $root/real-loader {cable} \"$@\"");
        machine.tool("/usr/bin/openFPGALoader", &script);
        let chip = Self(Arc::new(Mutex::new(State {
            part,
            tap: Tap::Reset,
            instruction: None,
            scanned: Vec::new(),
            bitstream: Vec::new(),
            loads: 0,
            rejects: false,
            enabled: false,
            restarted: false,
        })));
        let served = chip.clone();
        thread::spawn(move || listener.incoming().flatten().for_each(|it| drop(served.serve(it))));
        chip
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Answers until the loader hangs up.
    fn serve(&self, mut stream: TcpStream) -> io::Result<()> {
        let read = |stream: &mut TcpStream, length: usize| {
            let mut bytes = vec![0; length];
            stream.set_quickack(true)?;
            stream.read_exact(&mut bytes).map(|()| bytes)
        };
        loop {
            let answer = match &read(&mut stream, 6)?[..] {
                b"getinf" => read(&mut stream, 2).map(|_| b"xvcServer_v1.0:2048\n\0".to_vec())?,
                b"settck" => read(&mut stream, 5)?.split_off(1),
                _ => {
                    let bits =
                        u32::from_le_bytes(read(&mut stream, 4)?.try_into().unwrap()) as usize;
                    let mut tdo = vec![0; bits.div_ceil(8)];
                    let (tms, tdi) = (read(&mut stream, tdo.len())?, read(&mut stream, tdo.len())?);
                    let mut state = self.state();
                    for (byte, bit) in (0..bits).map(|at| (at / 8, at % 8)) {
                        let out = state.clock(tms[byte] >> bit & 1 == 1, tdi[byte] >> bit & 1 == 1);
                        tdo[byte] |= u8::from(out) << bit;
                    }
                    tdo
                }
            };
            stream.write_all(&answer)?;
        }
    }
}
