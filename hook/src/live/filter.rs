//! Writes the eBPF instructions of device programs: to allow more devices, or to deny some.

use allocator_lib::host::bpf::Program;
use allocator_lib::host::bpf::code::*;
use allocator_lib::{NodeNumber, Permissions};
use anyhow::Result;

/// What may be done with one device.
pub(super) type Rule = (NodeNumber, Permissions);

/// The registers. A program finds its argument in the second, and expects nothing of the others.
const RESULT: u8 = 0;
const ARGUMENT: u8 = 1;
const SCRATCH: u8 = 2;

/// A program that allows what `rules` allow, and leaves every other question to `program`.
pub(crate) fn widened(program: &Program, rules: &[Rule]) -> Result<Program> {
    let old = program.instructions()?;
    if let Some(mut numbers) = denied_by(&old) {
        numbers.retain(|denied| !rules.iter().any(|(number, _)| number == denied));
        return Program::load(&denying(&numbers));
    }
    // A board that comes back again and again must not make it grow.
    let answers = rules.iter().map(|rule| answer(*rule, true));
    let new = answers.filter(|new| !old.as_chunks().0.contains(new)).flatten();
    // Jumps are relative, so the old instructions work wherever they stand.
    Program::load(&Vec::from_iter(new.chain(old.iter().copied())))
}

/// The numbers that `code` denies, if [`denying`] has written it.
pub(super) fn denied_by(code: &[Instruction]) -> Option<Vec<NodeNumber>> {
    /// The instructions before the first answer.
    const OPENING: usize = 5;
    let value = |[.., v0, v1, v2, v3]: Instruction| u32::from_ne_bytes([v0, v1, v2, v3]);
    let number = |&[_, _, kind, _, major, _, minor, _, _]: &[Instruction; 9]| NodeNumber {
        block: value(kind) == node_type(true),
        major: value(major),
        minor: value(minor),
    };
    let numbers = Vec::from_iter(code.get(OPENING..)?.as_chunks().0.iter().map(number));
    (denying(&numbers) == code).then_some(numbers)
}

/// A program that denies reading and writing `numbers`, and allows all else.
pub(super) fn denying(numbers: &[NodeNumber]) -> Vec<Instruction> {
    let everything = Permissions { read: true, write: true, mknod: true };
    let opening = access(Permissions { mknod: false, ..everything });
    let allow = [instruction(MOVE, RESULT, 0, 0, 1), instruction(EXIT, 0, 0, 0, 0)];
    let skip_if_opening = [
        instruction(LOAD_WORD, SCRATCH, ARGUMENT, ACCESS_AND_TYPE, 0),
        instruction(AND, SCRATCH, 0, 0, opening << 16),
        instruction(JUMP_UNLESS_EQUAL, SCRATCH, 0, 2, 0),
    ];
    let denials = numbers.iter().flat_map(|number| answer((*number, everything), false));
    skip_if_opening.into_iter().chain(allow).chain(denials).chain(allow).collect()
}

/// The `BPF_DEVCG_ACC_*` bits of `permissions`.
pub(crate) fn access(permissions: Permissions) -> u32 {
    let Permissions { mknod, read, write } = permissions;
    u32::from(mknod) | u32::from(read) << 1 | u32::from(write) << 2
}

/// Returns `is_allowed` if the rule covers all that is asked, and otherwise runs off its own end.
fn answer((number, permissions): Rule, is_allowed: bool) -> [Instruction; 9] {
    let kind = node_type(number.block);
    [
        instruction(LOAD_WORD, SCRATCH, ARGUMENT, ACCESS_AND_TYPE, 0),
        // With the granted bits cleared, nothing but the type may be left.
        instruction(AND, SCRATCH, 0, 0, !(access(permissions) << 16)),
        instruction(JUMP_UNLESS_EQUAL, SCRATCH, 0, 6, kind),
        instruction(LOAD_WORD, SCRATCH, ARGUMENT, MAJOR, 0),
        instruction(JUMP_UNLESS_EQUAL, SCRATCH, 0, 4, number.major),
        instruction(LOAD_WORD, SCRATCH, ARGUMENT, MINOR, 0),
        instruction(JUMP_UNLESS_EQUAL, SCRATCH, 0, 2, number.minor),
        instruction(MOVE, RESULT, 0, 0, is_allowed.into()),
        instruction(EXIT, 0, 0, 0, 0),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_device_filter() {
        let seed = denying(&[NodeNumber { block: false, major: 195, minor: 1 }]).concat();
        devlease_fuzz::seeds([seed]).bytes(|bytes| denied_by(bytes.as_chunks().0).is_some());
    }
}
