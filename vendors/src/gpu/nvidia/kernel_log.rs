//! The kernel's log, in which the driver reports each fault of a card, most of them as an Xid.
//!
//! Reading it is much cheaper than asking nvidia-smi. Its format is in Linux's
//! Documentation/ABI/testing/dev-kmsg.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;

use allocator_lib::host::Sysroot;
use nix::libc;

/// The numbers of some of the records that the log still has.
pub(super) struct KernelLog {
    first: u64,
    /// That of the next record to be written.
    pub(super) next: u64,
    last_fault: Option<u64>,
}

impl KernelLog {
    /// `None` if it is closed to us, as it is to ordinary users and in most sandboxes.
    pub(super) fn read(root: &Sysroot) -> Option<Self> {
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = File::options().read(true).custom_flags(flags).open(root.path("/dev/kmsg"));
        let mut log = None;
        for line in BufReader::new(file.ok()?).split(b'\n') {
            let line = match line {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                line => line.ok()?,
            };
            let line = String::from_utf8_lossy(&line);
            // Indented lines belong to the record above them.
            if !line.starts_with(' ') {
                let number = line.split(',').nth(1)?.parse().ok()?;
                let log = log.get_or_insert(Self { first: number, next: 0, last_fault: None });
                log.next = number.saturating_add(1);
                log.last_fault = is_fault(&line).then_some(number).or(log.last_fault);
            }
        }
        log
    }

    /// Whether it has every record from `position` on, and no fault among them.
    pub(super) fn is_quiet_from(&self, position: u64) -> bool {
        self.first <= position && !self.has_fault_from(position)
    }

    pub(super) fn has_fault_from(&self, position: u64) -> bool {
        self.last_fault.is_some_and(|number| number >= position)
    }
}

fn is_fault(line: &str) -> bool {
    line.contains("NVRM") && ["Xid", "fail", "fallen off"].iter().any(|word| line.contains(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_kernel_log() {
        let log = "6,7,100,-;usb\n DEVICE=c1:2\n4,8,200,-;NVRM: Xid (PCI:0000:3b:00): 79\n";
        devlease_fuzz::files([("/dev/kmsg", log)], |root| {
            KernelLog::read(&Sysroot::new(root)).is_some_and(|log| log.has_fault_from(8))
        });
    }
}
