//! Registries that want TLS, a password or a token, and the engines' files for those.

use std::process::Command;

use serde_json::json;
use test_bundles::{Run, assert_mentions};

use crate::artifacts::entry;
use crate::cards::Cards;
use crate::registry::{Oras, REGISTRY, Registry, at_home};
use crate::server::{Server, reply};

/// `ci:secret`.
const PAIR: &str = "Y2k6c2VjcmV0";

/// Prints a token with every right to `lab/fft`, signed by a new `issuer.pem`.
const TOKEN: &str = r#"set -e
    openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=issuer -keyout issuer.key -out issuer.pem 2>/dev/null
    encode() { basenc --base64url -w0 | tr -d =; }
    chain=$(openssl x509 -in issuer.pem -outform der | base64 -w0)
    head=$(printf '{"alg":"RS256","x5c":["%s"]}' "$chain" | encode)
    access='[{"type":"repository","name":"lab/fft","actions":["pull","push"]}]'
    claims=$(printf '{"iss":"issuer","aud":"lab","exp":9999999999,"access":%s}' "$access" | encode)
    echo "$head.$claims.$(printf %s "$head.$claims" | openssl dgst -sha256 -sign issuer.key | encode)""#;

fn devlease(cards: &Cards, args: &str) -> Command {
    at_home(cards, cards.devlease(&args.split(' ').collect::<Vec<_>>()))
}

fn auths(key: &str, field: &str, value: &str) -> String {
    json!({"auths": {key: {field: value}}}).to_string()
}

#[test]
fn the_engines_certificates_and_credentials_are_found_where_they_keep_them() {
    let cards = Cards::new(1, &entry("", ""));
    let (Some(_registry), Some(oras)) = (Registry::closed(&cards, ""), Oras::find()) else {
        return;
    };
    let push = || devlease(&cards, "ip push fft ip/aes.bin");
    assert_mentions(&push().fails(), &["certificate", "certs.d"]);
    assert_mentions(&push().arg("--ca-file=ca.pem").fails(), &["401", "docker login"]);
    cards.shell(&format!("install -D ca.pem /etc/docker/certs.d/{REGISTRY}/ca.crt")).ok();
    oras.run(&cards, &format!("login --ca-file ca.pem -u ci -p secret {REGISTRY}"));
    push().ok();

    let fetch = || devlease(&cards, "ip fetch");
    cards.shell("mv /etc/docker /etc/containers; mv home/.docker docker").ok();
    assert_mentions(&fetch().fails(), &["podman login"]);
    fetch().env("DOCKER_CONFIG", cards.path("docker")).ok();
    let podmans = cards.inside("/run/containers/0/auth.json");
    cards.write(&podmans, auths(&format!("{REGISTRY}/lab"), "auth", PAIR));
    assert_eq!(cards.run("fpga,ip=fft").ok(), "c0=aes");

    // The cache doesn't stand in for a registry that says no.
    let wrong = cards.write("wrong.json", auths(REGISTRY, "auth", "Y2k6d3Jvbmc="));
    cards.set_up("", &entry("", &format!("auth_file = {wrong:?}")));
    let refusal = cards.run("fpga,ip=fft").fails();
    assert_mentions(&refusal, &["401", "wrong.json"]);
    assert!(!refusal.contains("Y2k6"), "{refusal}");
}

#[test]
fn a_credential_helper_a_client_certificate_and_the_hosts_names_are_used() {
    let host = "registry.test:5000";
    let cards = Cards::new(1, &entry("", "").replace(REGISTRY, host));
    let Some(_registry) = Registry::closed(&cards, "clientcas: [ca.pem]") else { return };
    let helper = format!(
        r#"[ "$1 $(cat)" = 'get {host}' ] && echo '{{"Username": "ci", "Secret": "secret"}}'"#
    );
    cards.script("docker-credential-lab", &helper);
    cards.script("docker-credential-none", "echo credentials not found in native keychain; exit 1");
    cards.script("docker-credential-locked", "echo the keyring is locked; exit 1");
    let install = format!(
        "set -e; echo 127.0.0.1 registry.test >hosts; mount --bind hosts /etc/hosts
        mount -t tmpfs helpers /usr/local/sbin; cp bin/docker-credential-* /usr/local/sbin
        folder=/etc/docker/certs.d/{host}; install -D ca.pem $folder/ca.crt
        cp client.pem $folder/client.cert; cp client.key $folder"
    );
    cards.shell(&install).ok();
    let configure =
        |config: serde_json::Value| cards.write("home/.docker/config.json", config.to_string());

    configure(json!({"credsStore": "none", "credHelpers": {host: "lab"}}));
    devlease(&cards, "ip push fft ip/aes.bin").ok();
    configure(json!({"credsStore": "lab", "auths": {host: {}}}));
    devlease(&cards, "program fft").ok();
    assert_eq!(cards.loads(), "c0=aes");
    for (helper, cause) in
        [("none", "docker login"), ("locked", "is locked"), ("absent", "credential-absent")]
    {
        configure(json!({"credsStore": helper}));
        assert_mentions(&devlease(&cards, "ip fetch").fails(), &[cause]);
    }
}

#[test]
fn a_token_is_got_with_a_password_or_an_identity_token() {
    let cards = Cards::new(1, &entry("", ""));
    let answer = json!({"access_token": cards.shell(TOKEN).ok()}).to_string();
    let issuer = Server::new(&cards, move |_, stream| {
        reply(stream, "200 OK", &answer);
        // Closing with a request's body unread would reset the connection.
        let _ = std::io::copy(stream, &mut std::io::sink());
    });
    let realm = issuer.url("token");
    let auth = format!(
        "auth: {{token: {{realm: '{realm}', service: lab, issuer: issuer, rootcertbundle: issuer.pem}}}}"
    );
    let Some(_registry) = Registry::start(&cards, "", &auth) else { return };
    let last = || issuer.requests().pop().unwrap();

    cards
        .write("home/.docker/config.json", auths(&format!("https://{REGISTRY}/v1/"), "auth", PAIR));
    devlease(&cards, "ip push fft ip/aes.bin").ok();
    assert_mentions(&last(), &["scope=repository%3Alab%2Ffft%3Apull%2Cpush&service=lab", PAIR]);
    cards.write("home/.docker/config.json", auths(REGISTRY, "identitytoken", "mine"));
    devlease(&cards, "program fft").ok();
    assert_mentions(&last(), &["POST /token "]);
    assert_eq!(cards.loads(), "c0=aes");
}
