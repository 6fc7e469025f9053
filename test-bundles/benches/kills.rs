//! Calls devlease again and again while it is killed at random. It fails if a card ever has two holders
//! or the wrong IP, if a clean-up is missed, if the fence has a gap, or if anything is left behind.
//!
//! An operation is one run of `devlease`, `devlease-runtime` or `devlease-hook`, killed or not. The hooks
//! that runc and crun run are not counted, nor are the broker's workers.
//!
//! `cargo bench --bench kills -- [light] [OPERATIONS [SEED]]`. By default there are 10,000 operations
//! on runc and crun, and with `light` a million on the rig's own runtime.

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/faults/rig/mod.rs"]
mod rig;

use std::time::Instant;

use rig::storm::Storm;
use test_bundles::Runtime;

fn main() {
    let mut words: Vec<_> = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect();
    let is_light = words.extract_if(.., |word| word == "light").count() > 0;
    let number = |at: usize, default| {
        let parse = |word: &String| word.replace([',', '_'], "").parse();
        words.get(at).map_or(Ok(default), parse).expect("numbers for the operations and the seed")
    };
    let (operations, seed) = (number(0, if is_light { 1_000_000 } else { 10_000 }), number(1, 1));
    let began = Instant::now();
    if is_light {
        let mut storm = Storm::on(None);
        storm.rage(operations, seed);
        print!("{}", storm.tally);
    } else {
        // crun takes a fraction of runc's time, which leaves more of the kills for devlease's own work.
        let (runc, [_, crun]) = (Runtime::fenced(), Runtime::runc_and_crun());
        for (runtime, fifths) in [(runc, 1), (crun, 4)] {
            let mut storm = Storm::on(Some(runtime));
            storm.rage(operations * fifths / 5, seed);
            print!("{}: {}", runtime.name, storm.tally);
        }
    }
    println!("every invariant held, with seed {seed}, in {:.0?}", began.elapsed());
}
