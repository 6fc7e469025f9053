//! One repository of an OCI registry: the distribution spec's pulls and pushes, and logging in.

use std::io::Read;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use devlease_ip::Reference;
use devlease_ip::transfer::{Failure, Job};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::SendBody;
use ureq::http::header::{CONTENT_LENGTH, CONTENT_TYPE, WWW_AUTHENTICATE};
use ureq::http::{Method, StatusCode, Uri};

use crate::credentials::{self, Secret};
use crate::http::{self, Client, NoTls, Query, Response};
use crate::{challenge, resolver};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// Images and indexes are taken too, so that the refusal can say what they are.
const MANIFESTS: &str = "application/vnd.oci.image.manifest.v1+json, \
    application/vnd.oci.image.index.v1+json, application/vnd.docker.distribution.manifest.v2+json";

pub(crate) struct Registry<'a> {
    client: Client,
    job: &'a Job,
    reference: &'a Reference,
    is_https: bool,
    authorization: Option<String>,
    /// The file whose credentials were used.
    login: Option<PathBuf>,
}

impl<'a> Registry<'a> {
    pub(crate) fn new(reference: &'a Reference, job: &'a Job) -> Result<Self> {
        let client = Client::new(job, Some(&reference.host))?;
        let is_https = reference.is_https != Some(false);
        Ok(Self { client, job, reference, is_https, authorization: None, login: None })
    }

    /// `None` if it still has the `known` digest. Registries don't count a HEAD as a pull.
    pub(crate) fn manifest(&mut self, known: Option<&str>) -> Result<Option<Response>> {
        let path = format!("manifests/{}", self.reference.target());
        if let Some(known) = known {
            let head = self.query(Method::HEAD, &path, false)?;
            let digest = head.headers().get("docker-content-digest");
            if head.status().is_success() && digest.is_some_and(|digest| digest == known) {
                return Ok(None);
            }
        }
        let mut response = self.query(Method::GET, &path, false)?;
        if response.status() == StatusCode::NOT_FOUND {
            return Err(match http::complaint(&mut response) {
                Some(words) => {
                    Failure::Missing.because(format!("the registry answered 404: {words}"))
                }
                // So does a front end whose registry is down.
                None => Failure::Passing.because("the server answered 404, and not as a registry"),
            });
        }
        self.success(response).map(Some)
    }

    pub(crate) fn blob(&mut self) -> Result<Response> {
        let response =
            self.query(Method::GET, &format!("blobs/{}", self.reference.target()), true)?;
        self.success(response)
    }

    pub(crate) fn put_blob(&mut self, body: &mut dyn Read, size: u64) -> Result<()> {
        let digest = self.reference.target();
        if self.query(Method::HEAD, &format!("blobs/{digest}"), true)?.status().is_success() {
            return Ok(());
        }
        let begun = self.upload(Method::POST, "blobs/uploads/", "application/octet-stream", b"")?;
        let base = self.uri("blobs/uploads/")?;
        let place = http::location(&base, &begun)?;
        let separator = if place.query().is_some() { '&' } else { '?' };
        let place = http::parse(&format!("{place}{separator}{}", form(&[("digest", digest)])))?;
        ensure!(http::is_https(&place) || !self.is_https, "the registry wants uploads without TLS");
        let is_here = http::is_same_origin(&base, &place);
        let request =
            http::request(Method::PUT, &place, self.authorization.as_deref().filter(|_| is_here))
                .header(CONTENT_TYPE, "application/octet-stream")
                .header(CONTENT_LENGTH, size);
        self.success(self.client.send(request, SendBody::from_reader(body))?).map(drop)
    }

    pub(crate) fn put_manifest(&mut self, manifest: &[u8]) -> Result<()> {
        let path = format!("manifests/{}", self.reference.target());
        self.upload(Method::PUT, &path, MANIFEST, manifest).map(drop)
    }

    fn uri(&self, path: &str) -> Result<Uri> {
        let Reference { host, repository, .. } = self.reference;
        let host = if host == "docker.io" { "registry-1.docker.io" } else { host };
        let scheme = if self.is_https { "https" } else { "http" };
        http::parse(&format!("{scheme}://{host}/v2/{repository}/{path}"))
    }

    fn query(&mut self, method: Method, path: &str, is_hashed: bool) -> Result<Response> {
        let accept = if is_hashed { "*/*" } else { MANIFESTS };
        self.exchange(path, |client, uri, authorization| {
            client.follow(uri, &Query { method: method.clone(), accept, authorization, is_hashed })
        })
    }

    fn upload(&mut self, method: Method, path: &str, kind: &str, body: &[u8]) -> Result<Response> {
        let response = self.exchange(path, |client, uri, authorization| {
            let request = http::request(method.clone(), uri, authorization);
            Ok((uri.clone(), client.send(request.header(CONTENT_TYPE, kind), body)?))
        })?;
        self.success(response)
    }

    /// Makes a request, and again after logging in if the registry itself asks for that.
    fn exchange(
        &mut self,
        path: &str,
        send: impl Fn(&Client, &Uri, Option<&str>) -> Result<(Uri, Response)>,
    ) -> Result<Response> {
        let attempt = |it: &Self| send(&it.client, &it.uri(path)?, it.authorization.as_deref());
        let (from, response) = match attempt(self) {
            Err(error) if error.is::<NoTls>() && self.may_lack_tls() => {
                self.is_https = false;
                attempt(self)?
            }
            answer => answer?,
        };
        if response.status() != StatusCode::UNAUTHORIZED
            || !http::is_same_origin(&from, &self.uri(path)?)
        {
            return Ok(response);
        }
        self.authorization = self.log_in(&response)?;
        Ok(attempt(self)?.1)
    }

    /// As for Docker, a registry on this host needs no `http://`, unless it is known to have TLS.
    fn may_lack_tls(&self) -> bool {
        let is_local = |uri: Uri| match resolver::host(&uri) {
            "localhost" => true,
            host => host.parse().is_ok_and(|address: IpAddr| address.is_loopback()),
        };
        self.reference.is_https.is_none()
            && !self.client.expects_tls
            && self.uri("").is_ok_and(is_local)
    }

    /// The `Authorization` that `refusal` asks for.
    fn log_in(&mut self, refusal: &Response) -> Result<Option<String>> {
        let login = credentials::find(self.reference, self.job.route.auth_file.as_deref())?;
        let (secret, file) = login.map(|login| (login.secret, login.file)).unzip();
        self.login = file;
        let headers = refusal.headers().get_all(WWW_AUTHENTICATE);
        let bearer = headers.iter().find_map(|it| challenge::bearer(it.to_str().ok()?));
        Ok(match (bearer, secret) {
            (_, Some(Secret::Bearer(token))) => Some(format!("Bearer {token}")),
            (Some(challenge), secret) => {
                let realm =
                    challenge.get("realm").context("the registry names no place to log in")?;
                let token = self.token(realm, challenge.get("service"), secret)?;
                Some(format!("Bearer {token}"))
            }
            (None, Some(Secret::Password(pair))) => Some(http::basic(pair)),
            (None, _) => None,
        })
    }

    /// See the distribution project's "Token Authentication Specification", and its OAuth 2 form.
    fn token(
        &self,
        realm: &str,
        service: Option<&String>,
        secret: Option<Secret>,
    ) -> Result<String> {
        let uri = http::parse(realm)?;
        ensure!(http::is_https(&uri) || !self.is_https, "the registry wants a login without TLS");
        let actions = if self.job.task.is_push() { "pull,push" } else { "pull" };
        let scope = format!("repository:{}:{actions}", self.reference.repository);
        let mut fields = vec![("scope", scope.as_str())];
        fields.extend(service.map(|service| ("service", service.as_str())));
        let response = if let Some(Secret::Identity(token)) = &secret {
            let grant = [("grant_type", "refresh_token"), ("refresh_token", token.as_str())];
            fields.extend(grant.into_iter().chain([("client_id", "devlease")]));
            let request = http::request(Method::POST, &uri, None)
                .header(CONTENT_TYPE, "application/x-www-form-urlencoded");
            self.client.send(request, form(&fields))?
        } else {
            let basic =
                if let Some(Secret::Password(it)) = &secret { Some(http::basic(it)) } else { None };
            let separator = if uri.query().is_some() { '&' } else { '?' };
            let uri = http::parse(&format!("{uri}{separator}{}", form(&fields)))?;
            let authorization = basic.as_deref();
            let query =
                Query { method: Method::GET, accept: "*/*", authorization, is_hashed: false };
            self.client.follow(&uri, &query)?.1
        };
        // It says nothing about the artifact.
        ensure!(response.status() != StatusCode::NOT_FOUND, "the registry's login answered 404");
        let answer = http::json(&mut self.success(response)?).unwrap_or_default();
        let mut tokens = ["token", "access_token"].into_iter().filter_map(|it| answer[it].as_str());
        Ok(tokens
            .find(|it| !it.is_empty())
            .context("the registry's login gave no token")?
            .to_owned())
    }

    fn success(&self, response: Response) -> Result<Response> {
        let is_refused = matches!(response.status().as_u16(), 401 | 403);
        let (host, uid) = (&self.reference.host, rustix::process::geteuid());
        let who = if uid.is_root() { " as root" } else { "" };
        let error = match http::success(response) {
            Err(error) if is_refused => error,
            result => return result,
        };
        match (&self.login, &self.job.route.auth_file) {
            (Some(file), _) => bail!(
                "{error} to the credentials in {}: log in again, or check their rights",
                file.display()
            ),
            (None, Some(file)) => bail!("{error}, and {} has no login for {host}", file.display()),
            (None, None) => {
                bail!("{error}: run `docker login {host}` or `podman login {host}`{who}")
            }
        }
    }
}

fn form(fields: &[(&str, &str)]) -> String {
    let field = |(name, value): &(&str, &str)| {
        format!("{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC))
    };
    fields.iter().map(field).collect::<Vec<_>>().join("&")
}
