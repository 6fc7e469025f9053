//! As much of NRI's messages as we use. Those that stand for a part of a spec have its JSON too.
//!
//! <https://github.com/containerd/nri/blob/main/pkg/api/api.proto>

use std::collections::BTreeMap;

use prost::Message;
use serde::{Deserialize, Serialize};

#[derive(Message)]
pub(crate) struct Registration {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
    #[prost(string, tag = "2")]
    pub(crate) index: String,
}

#[derive(Message)]
pub(crate) struct Subscription {
    /// Bit N - 1 stands for event N.
    #[prost(int32, tag = "2")]
    pub(crate) events: i32,
}

#[derive(Message)]
pub(crate) struct Synchronize {
    #[prost(message, repeated, tag = "1")]
    pub(crate) pods: Vec<Pod>,
    #[prost(message, repeated, tag = "2")]
    pub(crate) containers: Vec<Container>,
    #[prost(bool, tag = "3")]
    pub(crate) more: bool,
}

#[derive(Message)]
pub(crate) struct Synchronized {
    #[prost(bool, tag = "2")]
    pub(crate) more: bool,
}

/// What every call about a pod or a container begins with.
#[derive(Message)]
pub(crate) struct Subject {
    #[prost(message, required, tag = "1")]
    pub(crate) pod: Pod,
    #[prost(message, required, tag = "2")]
    pub(crate) container: Container,
}

/// How engines tell of the events for which they have no call of its own.
#[derive(Message)]
pub(crate) struct StateChange {
    #[prost(int32, tag = "1")]
    pub(crate) event: i32,
    #[prost(message, required, tag = "2")]
    pub(crate) pod: Pod,
    #[prost(message, required, tag = "3")]
    pub(crate) container: Container,
}

#[derive(Message)]
pub(crate) struct Pod {
    #[prost(string, tag = "1")]
    pub(crate) id: String,
    #[prost(string, tag = "2")]
    pub(crate) name: String,
    #[prost(string, tag = "4")]
    pub(crate) namespace: String,
    #[prost(btree_map = "string, string", tag = "6")]
    pub(crate) annotations: BTreeMap<String, String>,
}

#[derive(Message)]
pub(crate) struct Container {
    #[prost(string, tag = "1")]
    pub(crate) id: String,
    #[prost(string, tag = "2")]
    pub(crate) pod_id: String,
    #[prost(string, tag = "3")]
    pub(crate) name: String,
    #[prost(btree_map = "string, string", tag = "6")]
    pub(crate) annotations: BTreeMap<String, String>,
    #[prost(string, repeated, tag = "7")]
    pub(crate) args: Vec<String>,
    #[prost(string, repeated, tag = "8")]
    pub(crate) env: Vec<String>,
    #[prost(message, repeated, tag = "9")]
    pub(crate) mounts: Vec<Mount>,
    #[prost(message, required, tag = "10")]
    pub(crate) hooks: Hooks,
    #[prost(message, required, tag = "11")]
    pub(crate) linux: Linux,
    #[prost(uint32, tag = "12")]
    pub(crate) pid: u32,
}

#[derive(Message, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Mount {
    #[prost(string, tag = "1")]
    destination: String,
    #[prost(string, tag = "2")]
    r#type: String,
    #[prost(string, tag = "3")]
    source: String,
    #[prost(string, repeated, tag = "4")]
    options: Vec<String>,
}

#[derive(Message, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Hooks {
    #[prost(message, repeated, tag = "1")]
    prestart: Vec<Hook>,
    #[prost(message, repeated, tag = "2")]
    create_runtime: Vec<Hook>,
    #[prost(message, repeated, tag = "3")]
    create_container: Vec<Hook>,
    #[prost(message, repeated, tag = "4")]
    start_container: Vec<Hook>,
    #[prost(message, repeated, tag = "5")]
    poststart: Vec<Hook>,
    #[prost(message, repeated, tag = "6")]
    poststop: Vec<Hook>,
}

#[derive(Message, Serialize, Deserialize)]
#[serde(default)]
struct Hook {
    #[prost(string, tag = "1")]
    path: String,
    #[prost(string, repeated, tag = "2")]
    args: Vec<String>,
    #[prost(string, repeated, tag = "3")]
    env: Vec<String>,
    #[prost(message, optional, tag = "4")]
    timeout: Option<Number>,
}

#[derive(Message, Serialize)]
pub(crate) struct Linux {
    #[prost(message, repeated, tag = "1")]
    namespaces: Vec<Namespace>,
    #[prost(message, repeated, tag = "2")]
    devices: Vec<Device>,
    #[prost(message, required, tag = "3")]
    resources: Resources,
}

#[derive(Message, Serialize)]
struct Namespace {
    #[prost(string, tag = "1")]
    r#type: String,
    #[prost(string, tag = "2")]
    path: String,
}

#[derive(Message, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Device {
    #[prost(string, tag = "1")]
    path: String,
    #[prost(string, tag = "2")]
    r#type: String,
    #[prost(int64, tag = "3")]
    major: i64,
    #[prost(int64, tag = "4")]
    minor: i64,
    #[prost(message, optional, tag = "5")]
    file_mode: Option<Number>,
    #[prost(message, optional, tag = "6")]
    uid: Option<Number>,
    #[prost(message, optional, tag = "7")]
    gid: Option<Number>,
}

#[derive(Message, Serialize)]
struct Rule {
    #[prost(bool, tag = "1")]
    allow: bool,
    #[prost(string, tag = "2")]
    r#type: String,
    #[prost(message, optional, tag = "3")]
    major: Option<Number>,
    #[prost(message, optional, tag = "4")]
    minor: Option<Number>,
    #[prost(string, tag = "5")]
    access: String,
}

#[derive(Message, Serialize)]
struct Resources {
    #[prost(message, required, tag = "1")]
    memory: Memory,
    #[prost(message, required, tag = "2")]
    cpu: Cpu,
    #[prost(message, repeated, tag = "7")]
    devices: Vec<Rule>,
}

#[derive(Message, Serialize)]
struct Memory {
    #[prost(message, optional, tag = "1")]
    limit: Option<Number>,
}

#[derive(Message, Serialize)]
pub(crate) struct Cpu {
    #[prost(message, optional, tag = "2")]
    quota: Option<Number>,
    #[prost(message, optional, tag = "3")]
    period: Option<Number>,
    #[prost(string, tag = "6")]
    cpus: String,
    #[prost(string, tag = "7")]
    mems: String,
}

/// Any of the optional integers, which are all the same on the wire.
#[derive(Message, Serialize, Deserialize)]
#[serde(transparent)]
struct Number {
    #[prost(int64, tag = "1")]
    value: i64,
}

#[derive(Message)]
pub(crate) struct Created {
    #[prost(message, optional, tag = "1")]
    pub(crate) adjustment: Option<Adjustment>,
}

#[derive(Message)]
pub(crate) struct Adjustment {
    #[prost(message, repeated, tag = "3")]
    pub(crate) mounts: Vec<Mount>,
    #[prost(message, repeated, tag = "4")]
    pub(crate) env: Vec<Variable>,
    #[prost(message, required, tag = "5")]
    pub(crate) hooks: Hooks,
    #[prost(message, required, tag = "6")]
    pub(crate) linux: LinuxAdjustment,
}

#[derive(Message)]
pub(crate) struct Variable {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
    #[prost(string, tag = "2")]
    pub(crate) value: String,
}

#[derive(Message)]
pub(crate) struct LinuxAdjustment {
    #[prost(message, repeated, tag = "1")]
    pub(crate) devices: Vec<Device>,
    #[prost(message, optional, tag = "2")]
    pub(crate) resources: Option<CpusetAdjustment>,
}

/// [`Resources`], with nothing in it that another plugin might set too.
#[derive(Message)]
pub(crate) struct CpusetAdjustment {
    #[prost(message, required, tag = "2")]
    cpu: Cpu,
}

impl From<allocator_lib::Cpuset> for CpusetAdjustment {
    fn from(allocator_lib::Cpuset { cpus, mems }: allocator_lib::Cpuset) -> Self {
        Self { cpu: Cpu { cpus, mems, quota: None, period: None } }
    }
}
