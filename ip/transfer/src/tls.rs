//! TLS, with the host's certificates, the entry's, and those of the engines' `certs.d`.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore,
    SignatureScheme, StreamOwned,
};
use ureq::Error;
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, Either, LazyBuffers, NextTimeout, Transport,
    TransportAdapter,
};

use crate::{credentials, resolver};

/// The certificates that are particular to a server.
#[derive(Debug, Default)]
pub(crate) struct Trust {
    authorities: Vec<CertificateDer<'static>>,
    identity: Option<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)>,
}

impl Trust {
    /// A registry's folders are laid out as in containers-certs.d(5).
    pub(crate) fn read(ca_file: Option<&Path>, registry: Option<&str>) -> Result<Self> {
        let authorities = ca_file.map(certificates).transpose()?.unwrap_or_default();
        let mut trust = Self { authorities, identity: None };
        for file in registry.map(files_for).unwrap_or_default() {
            match file.extension().and_then(|suffix| suffix.to_str()) {
                Some("crt") => trust.authorities.extend(certificates(&file)?),
                Some("cert") if trust.identity.is_none() => {
                    let path = file.with_extension("key");
                    let key = PrivateKeyDer::from_pem_file(&path)
                        .with_context(|| format!("cannot read the key in {}", path.display()))?;
                    trust.identity = Some((certificates(&file)?, key));
                }
                _ => {}
            }
        }
        Ok(trust)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.authorities.is_empty() && self.identity.is_none()
    }

    fn config(&self) -> Result<ClientConfig> {
        let mut trusted = rustls_native_certs::load_native_certs().certs;
        trusted.extend(self.authorities.iter().cloned());
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        ensure!(!roots.is_empty(), "no certificate is trusted: install ca-certificates");
        #[allow(
            deprecated,
            reason = "it has no post-quantum keys, but aws-lc costs minutes to build"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let chains =
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier { chains, trusted }));
        match &self.identity {
            Some((chain, key)) => builder
                .with_client_auth_cert(chain.clone(), key.clone_key())
                .context("cannot use the client certificate in certs.d"),
            None => Ok(builder.with_no_client_auth()),
        }
    }
}

fn files_for(registry: &str) -> Vec<PathBuf> {
    let tops = credentials::config_home().into_iter().chain(["/etc".into()]);
    let folders = tops.flat_map(|top| ["containers", "docker"].map(|engine| top.join(engine)));
    let listing = |folder: PathBuf| {
        let entries = fs::read_dir(folder.join("certs.d").join(registry)).into_iter().flatten();
        let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        files.sort();
        files
    };
    folders.flat_map(listing).collect()
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let all = all.with_context(|| format!("cannot read the certificates in {}", path.display()))?;
    ensure!(!all.is_empty(), "{} has no certificate in PEM form", path.display());
    Ok(all)
}

/// The usual checks. Like OpenSSL and Go, it also takes a server whose own certificate is a trusted
/// authority's, which is what `openssl req -x509` makes.
#[derive(Debug)]
struct Verifier {
    chains: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        server: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.chains.verify_server_cert(server, intermediates, name, ocsp, now) {
            // The dates have been checked before this is found.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(other)))
                if matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity)) =>
            {
                if !self.trusted.iter().any(|it| **it == **server) {
                    return Err(CertificateError::UnknownIssuer.into());
                }
                verify_server_name(&server.try_into()?, name)
                    .map(|()| ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        server: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls12_signature(message, server, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        server: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls13_signature(message, server, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}

/// Stands in for ureq's own, which takes no [`Verifier`].
#[derive(Debug)]
pub(crate) struct TlsConnector {
    trust: Trust,
    /// Made when it is first needed, since the host has many certificates to read.
    config: OnceLock<Result<Arc<ClientConfig>>>,
}

impl TlsConnector {
    pub(crate) fn new(trust: Trust) -> Self {
        Self { trust, config: OnceLock::new() }
    }
}

impl<In: Transport> Connector<In> for TlsConnector {
    type Out = Either<In, Tls>;

    fn connect(
        &self,
        details: &ConnectionDetails<'_>,
        chained: Option<In>,
    ) -> Result<Option<Self::Out>, Error> {
        let transport = chained.ok_or(Error::ConnectionFailed)?;
        if !details.needs_tls() {
            return Ok(Some(Either::A(transport)));
        }
        let config = self.config.get_or_init(|| self.trust.config().map(Arc::new));
        let config = config.as_ref().map_err(|error| Error::Other(format!("{error:#}").into()))?;
        let name = ServerName::try_from(resolver::host(details.uri).to_owned());
        let name = name.map_err(|error| Error::Other(error.into()))?;
        let mut conn = ClientConnection::new(config.clone(), name)
            .map_err(|error| Error::Other(error.into()))?;
        let transport: Box<dyn Transport> = Box::new(transport);
        let mut sock = TransportAdapter::new(transport, details.current_time.clone());
        sock.set_timeout(details.timeout);
        conn.complete_io(&mut sock)?;
        let buffers = LazyBuffers::new(
            details.config.input_buffer_size(),
            details.config.output_buffer_size(),
        );
        Ok(Some(Either::B(Tls { buffers, stream: StreamOwned::new(conn, sock) })))
    }
}

pub(crate) struct Tls {
    buffers: LazyBuffers,
    stream: StreamOwned<ClientConnection, TransportAdapter>,
}

impl std::fmt::Debug for Tls {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Tls")
    }
}

impl Transport for Tls {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        self.stream.sock.set_timeout(timeout);
        self.stream.write_all(&self.buffers.output()[..amount])?;
        Ok(self.stream.flush()?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.stream.sock.set_timeout(timeout);
        let amount = match self.stream.read(self.buffers.input_append_buf()) {
            // Many servers just hang up. What is cut short then has the wrong length or hash.
            Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => 0,
            amount => amount?,
        };
        self.buffers.input_appended(amount);
        Ok(amount > 0)
    }

    fn is_open(&mut self) -> bool {
        self.stream.sock.get_mut().is_open()
    }

    fn is_tls(&self) -> bool {
        true
    }
}
