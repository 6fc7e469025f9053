//! HTTP requests and their redirects, and failures in words that have no secret in them.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use devlease_ip::transfer::{Failure, Job};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use rustls::CertificateError;
use serde_json::Value;
use ureq::http::header::{ACCEPT, AUTHORIZATION, LOCATION};
use ureq::http::{Method, Request, Uri, request};
use ureq::unversioned::transport::{
    ConnectProxyConnector, Connector, SocksConnector, TcpConnector,
};
use ureq::{Agent, AsSendBody, Error, Proxy};

use crate::resolver::{self, HostsResolver};
use crate::tls::{TlsConnector, Trust};

pub(crate) type Response = ureq::http::Response<ureq::Body>;

const MAX_REDIRECTS: usize = 20;

/// What people and servers leave in URLs, though it doesn't belong there.
const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

/// A server that was spoken to with TLS, and answered without.
#[derive(Debug, thiserror::Error)]
#[error("{0} doesn't speak TLS: if that is meant, put http:// before it")]
pub(crate) struct NoTls(String);

pub(crate) struct Client {
    agent: Agent,
    /// Whether the server has certificates of its own here.
    pub(crate) expects_tls: bool,
}

/// A request with no body, which can follow redirects.
pub(crate) struct Query<'a> {
    pub(crate) method: Method,
    pub(crate) accept: &'a str,
    /// It is sent only to the first scheme, host and port.
    pub(crate) authorization: Option<&'a str>,
    /// Whether the answer's hash is known, so that it may come without TLS.
    pub(crate) is_hashed: bool,
}

impl Client {
    pub(crate) fn new(job: &Job, registry: Option<&str>) -> Result<Self> {
        let proxy = match job.route.proxy.as_deref().map(str::trim).filter(|it| !it.is_empty()) {
            Some(url) => Some(Proxy::new(url).context("proxy is no HTTP or SOCKS proxy's URL")?),
            None => job.task.is_push().then(Proxy::try_from_env).flatten(),
        };
        // A registry may hash all of an upload before it answers.
        let stall = Duration::from_secs(if job.task.is_push() { 300 } else { 30 });
        let config = Agent::config_builder()
            .proxy(proxy)
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("devlease/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(15)))
            .timeout_per_read(Some(stall))
            .timeout_per_write(Some(stall));
        let trust = Trust::read(job.route.ca_file.as_deref(), registry)?;
        let expects_tls = !trust.is_empty();
        let connector =
            Connector::<()>::chain(SocksConnector::default(), ConnectProxyConnector::default())
                .chain(TcpConnector::default())
                .chain(TlsConnector::new(trust));
        Ok(Self { agent: Agent::with_parts(config.build(), connector, HostsResolver), expects_tls })
    }

    /// The file at `url`, which may have a user and a password in it.
    pub(crate) fn download(&self, url: &str) -> Result<Response> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let authority = &rest[..rest.find(['/', '?', '#']).unwrap_or(rest.len())];
        let user = authority.rsplit_once('@').map(|(user, _)| user);
        let authorization = user.map(|user| {
            let (name, password) = user.split_once(':').unwrap_or((user, ""));
            basic(percent_decode_str(&format!("{name}:{password}")).collect::<Vec<_>>())
        });
        let uri = parse(&format!("{scheme}://{}", &rest[user.map_or(0, |it| it.len() + 1)..]))?;
        let authorization = authorization.as_deref();
        let query = Query { method: Method::GET, accept: "*/*", authorization, is_hashed: true };
        success(self.follow(&uri, &query)?.1)
    }

    /// The last answer, and where it came from.
    pub(crate) fn follow(&self, first: &Uri, query: &Query<'_>) -> Result<(Uri, Response)> {
        let mut uri = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let authorization = query.authorization.filter(|_| is_same_origin(first, &uri));
            let request = request(query.method.clone(), &uri, authorization);
            let response = self.send(request.header(ACCEPT, query.accept), ())?;
            if !response.status().is_redirection() {
                return Ok((uri, response));
            }
            let next = location(&uri, &response)?;
            ensure!(
                query.is_hashed || is_https(&next) || !is_https(&uri),
                "the server redirects to {}, without TLS",
                resolver::host(&next)
            );
            uri = next;
        }
        bail!("the server redirects more than {MAX_REDIRECTS} times")
    }

    pub(crate) fn send(
        &self,
        request: request::Builder,
        body: impl AsSendBody,
    ) -> Result<Response> {
        let request =
            request.body(body).context("a credential has characters that HTTP forbids")?;
        let uri = request.uri();
        let mut server = format!("{}:{}", uri.host().unwrap_or_default(), resolver::port(uri));
        if let Some(proxy) = self.agent.config().proxy().filter(|it| !it.is_no_proxy(uri)) {
            server += &format!(" through the proxy {}", proxy.host());
        }
        self.agent.run(request).map_err(|error| explain(error, server))
    }
}

pub(crate) fn request(method: Method, uri: &Uri, authorization: Option<&str>) -> request::Builder {
    let request = Request::builder().method(method).uri(uri);
    authorization.into_iter().fold(request, |request, it| request.header(AUTHORIZATION, it))
}

/// The `Authorization` for `USER:PASSWORD`.
pub(crate) fn basic(pair: impl AsRef<[u8]>) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(pair))
}

pub(crate) fn parse(url: &str) -> Result<Uri> {
    let uri: Uri =
        utf8_percent_encode(url, UNSAFE).to_string().parse().context("a URL is wrong")?;
    ensure!(matches!(uri.scheme_str(), Some("http" | "https")), "a URL is neither HTTP nor HTTPS");
    Ok(uri)
}

pub(crate) fn is_https(uri: &Uri) -> bool {
    uri.scheme_str() == Some("https")
}

pub(crate) fn is_same_origin(a: &Uri, b: &Uri) -> bool {
    let origin = |uri| (is_https(uri), resolver::host(uri).to_lowercase(), resolver::port(uri));
    origin(a) == origin(b)
}

/// Where the answer to a request for `base` points.
pub(crate) fn location(base: &Uri, response: &Response) -> Result<Uri> {
    let header = response.headers().get(LOCATION).context("the server's answer has no Location")?;
    join(base, &String::from_utf8_lossy(header.as_bytes()))
}

/// See RFC 3986, section 5.2.
fn join(base: &Uri, link: &str) -> Result<Uri> {
    let scheme = base.scheme_str().unwrap_or_default();
    let (path, query) = link.split_at(link.find(['?', '#']).unwrap_or(link.len()));
    if path.starts_with("//") {
        return parse(&format!("{scheme}:{link}"));
    } else if path.split('/').next().is_some_and(|first| first.contains(':')) {
        return parse(link);
    }
    let mut segments: Vec<&str> = base.path().split('/').skip(1).collect();
    if !path.is_empty() {
        segments.truncate(if path.starts_with('/') { 0 } else { segments.len().saturating_sub(1) });
        for segment in path.strip_prefix('/').unwrap_or(path).split('/') {
            match segment {
                "." => {}
                ".." => _ = segments.pop(),
                _ => segments.push(segment),
            }
        }
    }
    let authority = base.authority().map_or("", |it| it.as_str());
    parse(&format!("{scheme}://{authority}/{}{query}", segments.join("/")))
}

/// A small answer, such as a token or an error.
pub(crate) fn json(response: &mut Response) -> Option<Value> {
    let bytes = response.body_mut().with_config().limit(1 << 20).read_to_vec().ok()?;
    serde_json::from_slice(&bytes).ok()
}

/// What a registry says is wrong: see the distribution spec's "Error Codes".
pub(crate) fn complaint(response: &mut Response) -> Option<String> {
    let error = &json(response)?["errors"][0];
    Some(format!("{:.200}", error["message"].as_str().or(error["code"].as_str())?))
}

/// Turns a status that is no success into an error, with a registry's own words for it.
pub(crate) fn success(mut response: Response) -> Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let words = complaint(&mut response).map(|words| format!(" ({words})"));
    let message = format!("the server answered {status}{}", words.unwrap_or_default());
    Err(match status.as_u16() {
        404 | 410 => Failure::Missing.because(message),
        408 | 429 | 500.. => Failure::Passing.because(message),
        _ => anyhow!(message),
    })
}

fn explain(error: Error, server: String) -> anyhow::Error {
    let tls = match &error {
        Error::Io(error) => error.get_ref().and_then(|it| it.downcast_ref::<rustls::Error>()),
        _ => None,
    };
    match (tls, &error) {
        (Some(rustls::Error::InvalidMessage(_)), _) => NoTls(server).into(),
        (Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)), _) => anyhow!(
            "the certificate of {server} is from no authority that this host trusts: name that in \
             ca_file or, for a registry, put it into the engine's certs.d"
        ),
        (Some(tls), _) => anyhow!("TLS with {server} failed: {tls}"),
        (_, Error::HostNotFound) => {
            Failure::Passing.because(format!("cannot reach {server}: the name has no address"))
        }
        (_, Error::Io(error)) => {
            Failure::Passing.because(format!("cannot reach {server}: {error}"))
        }
        (_, Error::Timeout(_) | Error::ConnectionFailed | Error::ConnectProxyFailed(_)) => {
            Failure::Passing.because(format!("cannot reach {server}: {error}"))
        }
        // Its text has the whole URL.
        (_, Error::BadUri(_)) => anyhow!("the URL is wrong"),
        _ => anyhow!("cannot talk to {server}: {error}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_resolved_against_its_request() {
        let base = parse("https://a:1/b/c?q").unwrap();
        for (link, joined) in [
            ("http://x/y?z", "http://x/y?z"),
            ("//x/y", "https://x/y"),
            ("/y/?u=http://z", "https://a:1/y/?u=http://z"),
            ("d e", "https://a:1/b/d%20e"),
            ("./../d", "https://a:1/d"),
            ("?r", "https://a:1/b/c?r"),
        ] {
            assert_eq!(join(&base, link).unwrap(), joined);
        }
        assert!(join(&base, "file://a/etc/passwd").is_err());
    }

    #[test]
    fn fuzz_location() {
        let base = parse("https://a:1/b/c?q").unwrap();
        devlease_fuzz::seeds(["http://x/y?z", "//x/y", "./../d e?r#f"]).text(|link| {
            let Ok(joined) = join(&base, link) else { return false };
            assert!(is_same_origin(&base, &joined) || link.starts_with("//") || link.contains(':'));
            true
        });
    }
}
