//! The cards' vendor. It never says what a card holds, so one has its IP only if devlease remembers
//! rightly.

use std::{fs, io};

use anyhow::{Result, bail};
use serde_json::{Value, json};

use crate::{FOLDER, cards, items, log, text};

pub(crate) fn run(verb: &str) -> Result<()> {
    let input: Value = serde_json::from_str(&io::read_to_string(io::stdin())?)?;
    let lease = text(&input["lease"]);
    let held: Vec<_> = items(&input["devices"]).iter().map(|it| text(&it["id"])).collect();
    match verb {
        "register" => {
            let verbs = ["program", "prepare", "release", "reset"];
            println!("{}", json!({"api_version": "1.0.0", "verbs": verbs, "guards_ip": true}));
        }
        "discover" => println!("{}", fs::read_to_string(FOLDER.join(text(&input["pool"])))?),
        "program" | "reset" => {
            let (card, design) = (text(&input["device"]["id"]), text(&input["ip"]["id"]));
            let _taken = cards::take(card, false, verb)?;
            fs::write(FOLDER.join(card), design)?;
            log(format!("{verb} {card} {design}"));
        }
        "prepare" => {
            log(format!("prepare {lease} {}", held.join(" ")));
            let volume = |step| json!({"name": lease, "driver": "local", "operation": step});
            let mount = json!({"host": *FOLDER, "container": "/rig", "read_only": false});
            println!(
                "{}",
                json!({"mounts": [mount], "volumes": (["create", "delete"].map(volume))})
            );
        }
        "release" => {
            for card in &held {
                cards::take(card, false, &format!("the clean-up after {lease}"))?;
            }
            log(format!("release {lease} {}", held.join(" ")));
        }
        _ => bail!("no verb {verb}"),
    }
    Ok(())
}
