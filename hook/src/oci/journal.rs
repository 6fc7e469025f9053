//! Changes to JSON that are written down as they are made, so that they can be taken back.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// One change. It names what it put there, so that whatever others changed since is spared.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Change {
    /// A JSON pointer.
    at: String,
    /// Whether it concerns an item of the list there, and not the value itself.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    item: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    old: Option<Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    new: Option<Value>,
    /// Where an item was that has been removed. The order of rules and variables matters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
}

/// Edits a JSON object.
pub(crate) struct Journal<'a> {
    json: &'a mut Value,
    pub(crate) changes: Vec<Change>,
}

impl<'a> Journal<'a> {
    pub(crate) fn new(json: &'a mut Value) -> Self {
        Self { json, changes: Vec::new() }
    }

    pub(crate) fn json(&self) -> &Value {
        self.json
    }

    /// Sets the value at `at`, making the objects that lead to it.
    pub(crate) fn set(&mut self, at: &str, new: Value) -> Result<()> {
        let (parent, key) = at.rsplit_once('/').context("a pointer begins with a slash")?;
        let object = self.ensure(parent, json!({}))?.as_object_mut();
        let object = object.with_context(|| format!("{} is not an object", dotted(parent)))?;
        let old = object.insert(key.into(), new.clone());
        self.changes.push(Change { at: at.into(), item: false, old, new: Some(new), index: None });
        Ok(())
    }

    /// Adds `new` at the end of the list at `at`.
    pub(crate) fn push(&mut self, at: &str, new: impl Serialize) -> Result<()> {
        let new = serde_json::to_value(new)?;
        self.list(at)?.push(new.clone());
        self.note_item(at, None, new);
        Ok(())
    }

    /// Puts `new` in place of the last item of the list that is the `same`, or else at its end.
    pub(crate) fn put(
        &mut self,
        at: &str,
        new: impl Serialize,
        same: impl Fn(&Value) -> bool,
    ) -> Result<()> {
        let new = serde_json::to_value(new)?;
        let list = self.list(at)?;
        let old = match list.iter_mut().rfind(|item| same(item)) {
            Some(item) if *item == new => return Ok(()),
            Some(item) => Some(std::mem::replace(item, new.clone())),
            None => {
                list.push(new.clone());
                None
            }
        };
        self.note_item(at, old, new);
        Ok(())
    }

    fn note_item(&mut self, at: &str, old: Option<Value>, new: Value) {
        self.changes.push(Change { at: at.into(), item: true, old, new: Some(new), index: None });
    }

    /// Takes the `unwanted` items out of the list at `at`, if there is one.
    pub(crate) fn remove(&mut self, at: &str, unwanted: impl Fn(&Value) -> bool) {
        let Some(list) = self.json.pointer_mut(at).and_then(Value::as_array_mut) else { return };
        for index in (0..list.len()).rev() {
            if unwanted(&list[index]) {
                let (old, index) = (Some(list.remove(index)), Some(index));
                self.changes.push(Change { at: at.into(), item: true, old, new: None, index });
            }
        }
    }

    /// The list at `at`, which is made if need be. Changes to its items are not written down.
    pub(crate) fn list(&mut self, at: &str) -> Result<&mut Vec<Value>> {
        let list = self.ensure(at, json!([]))?.as_array_mut();
        list.with_context(|| format!("{} is not a list", dotted(at)))
    }

    fn ensure(&mut self, at: &str, empty: Value) -> Result<&mut Value> {
        if self.json.pointer(at).is_none_or(Value::is_null) {
            self.set(at, empty)?;
        }
        Ok(self.json.pointer_mut(at).expect("it was there, or has just been set"))
    }
}

impl Change {
    /// Takes the change back, unless what it put there is gone. Later changes must go first.
    pub(crate) fn undo(self, json: &mut Value) -> Option<()> {
        if self.item {
            let list = json.pointer_mut(&self.at)?.as_array_mut()?;
            let index = match &self.new {
                Some(new) => list.iter().rposition(|item| item == new)?,
                None => self.index?.min(list.len()),
            };
            let replaced = index..index + usize::from(self.new.is_some());
            list.splice(replaced, self.old);
            return Some(());
        }
        let (parent, key) = self.at.rsplit_once('/')?;
        let object = json.pointer_mut(parent)?.as_object_mut()?;
        object.get(key).filter(|now| Some(*now) == self.new.as_ref())?;
        match self.old {
            Some(old) => object.insert(key.into(), old),
            None => object.shift_remove(key),
        };
        Some(())
    }
}

fn dotted(pointer: &str) -> String {
    pointer.trim_start_matches('/').replace('/', ".")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edit(json: &mut Value) -> Vec<Change> {
        let mut journal = Journal::new(json);
        journal.put("/env", "A=new", |item| item == "A=old").unwrap();
        journal.push("/env", "B=1").unwrap();
        journal.push("/linux/resources/devices", json!({ "major": 1 })).unwrap();
        journal.set("/linux/resources/cpu/cpus", json!("0-3")).unwrap();
        journal.changes
    }

    fn undo(changes: Vec<Change>, json: &mut Value) {
        for change in changes.into_iter().rev() {
            change.undo(json);
        }
    }

    #[test]
    fn undoing_restores_the_text() {
        let before = json!({ "env": ["B=1", "A=old", "C=2"], "z": 1 });
        let mut json = before.clone();
        let changes = edit(&mut json);
        assert_eq!(json["env"], json!(["B=1", "A=new", "C=2", "B=1"]));
        undo(changes, &mut json);
        assert_eq!(json.to_string(), before.to_string());
    }

    #[test]
    fn removed_items_come_back_in_their_places() {
        let before = json!({ "env": ["A=1", "B=1", "A=2", "C=1"] });
        let mut json = before.clone();
        let mut journal = Journal::new(&mut json);
        journal.remove("/env", |item| item.as_str().unwrap().starts_with("A="));
        journal.remove("/absent", |_| true);
        journal.push("/env", "A=3").unwrap();
        let changes = journal.changes;
        assert_eq!(json, json!({ "env": ["B=1", "C=1", "A=3"] }));
        undo(changes, &mut json);
        assert_eq!(json, before);
    }

    #[test]
    fn undoing_spares_what_was_changed_since() {
        let mut json = json!({ "env": ["A=old"] });
        let changes = edit(&mut json);
        json["env"][0] = json!("A=theirs");
        json["linux"]["resources"]["cpu"]["cpus"] = json!("7");
        undo(changes, &mut json);
        let expected = json!({
            "env": ["A=theirs"],
            "linux": { "resources": { "cpu": { "cpus": "7" } } },
        });
        assert_eq!(json, expected);
    }
}
