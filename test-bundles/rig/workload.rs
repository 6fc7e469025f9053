//! A holder that bears witness to its cards: at its start, for each line of its input, and at the end
//! of that. Each time it prints its nodes.

use std::io::{self, Write};
use std::path::PathBuf;
use std::{env, fs};

use anyhow::Result;
use serde_json::Value;

use crate::{FOLDER, cards, items, log, text};

/// `ip` is what its FPGAs should hold, and `count` how many devices it should have.
pub(crate) fn run(ip: &str, count: usize) -> Result<()> {
    let folder = PathBuf::from(env::var_os("DEVLEASE_DIR").unwrap_or("/run/devlease".into()));
    let told: Value = match count {
        0 => Value::Null,
        _ => serde_json::from_slice(&fs::read(folder.join("lease.json"))?)?,
    };
    let (lease, devices) = (text(&told["lease"]), items(&told["devices"]));
    if devices.len() != count {
        log(format!("fault {lease} has {} of its {count} devices", devices.len()));
    }
    let take = |it: &Value| cards::take(text(&it["id"]), it["shared"] == true, lease);
    let _taken = devices.iter().map(take).collect::<Result<Vec<_>>>()?;
    let nodes: Vec<_> = devices.iter().flat_map(|it| items(&it["nodes"])).map(text).collect();

    let witness = || -> Result<()> {
        for node in nodes.iter().filter(|node| cards::is_shut(node)) {
            log(format!("fault {lease} could not open its own {node}"));
        }
        for device in devices.iter().filter(|it| it["vendor"] == "plugin") {
            let card = text(&device["id"]);
            log(format!("use {lease} {card} {ip} {}", fs::read_to_string(FOLDER.join(card))?));
        }
        // A killed runtime may have taken the other end with it.
        let _ = writeln!(io::stdout(), "{}", nodes.join(" "));
        Ok(())
    };
    witness()?;
    io::stdin().lines().try_for_each(|_| witness())?;
    witness()
}
