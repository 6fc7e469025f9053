//! People: who has asked, whom that counts against, and whom a rule admits.

use serde::{Deserialize, Serialize};

use super::request::Request;

/// A user as the kernel reports it. Unlike a request's `user`, nobody can choose it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Caller {
    /// The user's id.
    pub uid: u32,
    /// The user's name.
    pub name: String,
    /// The groups of the process that asks. They matter only while its request is judged.
    #[serde(skip)]
    pub gids: Vec<u32>,
    /// Whether that process is root's, also by way of sudo, and so may do anything.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_root: bool,
}

/// A caller is the same after a trip through the store, which keeps no groups.
impl PartialEq for Caller {
    fn eq(&self, other: &Self) -> bool {
        (self.uid, self.is_root) == (other.uid, other.is_root)
    }
}

impl Caller {
    /// Whether it may change or end what counts against `account`.
    pub fn may_change(&self, account: &Account) -> bool {
        self.is_root || *account == Account::Uid(self.uid)
    }
}

/// Whom a request counts against, in caps and in the fair order. No label chooses it.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Account {
    /// All containers of which nobody can say who has started them.
    #[default]
    Shared,
    /// A user whom the kernel vouches for.
    Uid(u32),
    /// A name that the host trusts: a pod's namespace, or the value of `user_variable`.
    Named(String),
}

impl Account {
    pub(crate) fn is_shared(&self) -> bool {
        *self == Self::Shared
    }
}

/// Who is behind a lease or a request.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Identity {
    /// The name that people are shown.
    pub(crate) user: Option<String>,
    pub(crate) account: Account,
}

impl Identity {
    /// Only root's requests can bear another's name.
    pub(crate) fn of(request: &Request, caller: Option<&Caller>) -> Self {
        let label = request.user.clone().filter(|_| caller.is_none_or(|caller| caller.is_root));
        let account = match (&label, caller) {
            (Some(name), _) if request.is_vouched => Account::Named(name.clone()),
            (_, Some(caller)) => Account::Uid(caller.uid),
            _ => Account::Shared,
        };
        Self { user: label.or_else(|| Some(caller?.name.to_lowercase())), account }
    }
}

/// Whether the kernel vouches for the name `user`.
pub(crate) fn is_verified(user: &Option<String>, caller: &Option<Caller>) -> bool {
    user.as_ref().zip(caller.as_ref()).is_some_and(|(user, it)| it.name.to_lowercase() == *user)
}

/// Whose data a device has after a lease. A label tells containers apart, and never passes one off
/// as a user: labels are in lower case.
pub(crate) fn tenant(user: &Option<String>, account: &Account) -> Option<String> {
    match account {
        Account::Shared => user.clone(),
        Account::Uid(uid) => Some(format!("UID {uid} {}", user.as_deref().unwrap_or_default())),
        Account::Named(name) => Some(format!("NAMED {name}")),
    }
}

/// Whom a rule admits that is off unless the operator sets it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Allowed {
    /// Not even root.
    #[default]
    Nobody,
    /// These, and root.
    Only(People),
    /// Anybody.
    Everyone,
}

/// The users and groups that a rule admits.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct People {
    /// Users, by name or id.
    pub users: Vec<String>,
    /// Groups, by name or id.
    pub groups: Vec<String>,
}
