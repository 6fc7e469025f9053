//! Turns names into addresses as the host's other programs do.
//!
//! A static program can't safely load the C library's modules for mDNS, systemd-resolved and the
//! like, so getent does. On a host without that, the library reads /etc/hosts and asks DNS itself.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use allocator_lib::host::tool::{self, Tool};
use ureq::Error;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::NextTimeout;

const PATIENCE: Duration = Duration::from_secs(30);

/// As many as ureq has room for.
const MAX_ADDRESSES: usize = 16;

#[derive(Debug)]
pub(crate) struct HostsResolver;

/// The host of `uri`, without the brackets of an IPv6 address.
pub(crate) fn host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

pub(crate) fn port(uri: &Uri) -> u16 {
    uri.port_u16().unwrap_or(if uri.scheme_str() == Some("https") { 443 } else { 80 })
}

impl Resolver for HostsResolver {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, Error> {
        let is_name = host(uri).parse::<IpAddr>().is_err();
        let Some(getent) = tool::find("getent").filter(|_| is_name) else {
            return DefaultResolver::default().resolve(uri, config, timeout);
        };
        let output = Tool::new(getent).args(["--", "ahosts", host(uri)]).output_within(PATIENCE);
        let listing = output.map_err(|_| Error::HostNotFound)?.stdout;
        let mut addresses: Vec<IpAddr> =
            listing.lines().filter_map(|line| line.split(' ').next()?.parse().ok()).collect();
        // Each comes once for each type of socket.
        addresses.dedup();
        let is_socks = uri.scheme_str().is_some_and(|scheme| scheme.starts_with("socks"));
        let port = if is_socks { uri.port_u16().unwrap_or(1080) } else { port(uri) };
        let mut found = self.empty();
        addresses.iter().take(MAX_ADDRESSES).for_each(|it| found.push(SocketAddr::new(*it, port)));
        if found.is_empty() { Err(Error::HostNotFound) } else { Ok(found) }
    }
}
