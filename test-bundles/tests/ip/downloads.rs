//! IP at a URL.

use std::fs;
use std::io::{self, Write};
use std::net::TcpStream;
use std::sync::mpsc;

use rustix::process::Signal;
use test_bundles::{Run, assert_mentions, program, wait_until};

use crate::cards::{Cards, sha256};
use crate::server::{Server, reply};

/// The config of the IP `fft`, whose file contains its name.
fn source(url: &str, more: &str) -> String {
    format!("[[ip]]\nname = 'fft'\nurl = '{url}'\nsha256 = '{}'\n{more}", sha256("fft"))
}

/// Cards whose IP `fft` comes from a server that answers so.
pub(crate) fn served(
    count: usize,
    more: &str,
    answer: impl FnMut(usize, &mut TcpStream) + Send + 'static,
) -> (Cards, Server) {
    let cards = Cards::new(count, "");
    let server = Server::new(&cards, answer);
    cards.set_up("max_ip_size = '1MB'", &source(&server.url("fft.bin"), more));
    (cards, server)
}

fn the_file(_: usize, stream: &mut TcpStream) {
    reply(stream, "200 OK", "fft");
}

/// The downloads that have any contents, whole or not.
fn cached(cards: &Cards) -> Vec<std::path::PathBuf> {
    let files = fs::read_dir(cards.path("state/ip-cache/downloads")).unwrap().flatten();
    files.filter(|file| file.metadata().unwrap().len() > 0).map(|file| file.path()).collect()
}

#[test]
fn many_containers_share_one_download_which_holds_up_nobody_else() {
    let (release, gate) = mpsc::channel::<()>();
    let (cards, server) = served(5, "", move |number, stream| {
        let _ = gate.recv();
        the_file(number, stream);
    });
    let mut jobs: Vec<_> = (0..5).map(|_| cards.launch("fpga,ip=fft")).collect();
    let has_lock_open = |pid: u32| {
        let files = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
        let mut paths = files.flat_map(|file| fs::read_link(file.path()));
        paths.any(|path| path.ends_with(sha256("fft") + ".lock"))
    };
    wait_until("all want the file", || jobs.iter().all(|job| has_lock_open(job.pid())));
    cards.run("fpga=5,ip=vadd").ok();

    drop(release);
    jobs.iter_mut().for_each(|job| assert_eq!(&job.wait().ok()[2..], "=fft"));
    assert_eq!(server.requests().len(), 1);
    drop(server);
    assert_eq!(&cards.run("fpga,ip=fft").ok()[2..], "=fft");
}

#[test]
fn a_server_error_and_a_broken_transfer_are_retried_and_a_redirect_is_followed() {
    let (cards, server) = served(1, "", |number, stream| match number {
        0 => reply(stream, "503 Busy", "later"),
        1 => write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nf").unwrap(),
        2 => reply(stream, "302 Found\r\nLocation: /moved", ""),
        _ => the_file(number, stream),
    });
    assert_eq!(cards.run("fpga,ip=fft").ok(), "c0=fft");
    assert!(server.requests()[3].starts_with("GET /moved "));
}

#[test]
fn the_entrys_proxy_is_used_and_that_of_the_environment_is_not() {
    let (cards, origin) = served(1, "", the_file);
    let proxy = Server::new(&cards, the_file);
    cards.devlease(&["ip", "fetch"]).env("http_proxy", proxy.url("")).ok();
    assert_eq!((origin.requests().len(), proxy.requests().len()), (1, 0));

    cards.devlease(&["ip", "remove", "fft"]).ok();
    cards.set_up("", &source(&origin.url("fft.bin"), &format!("proxy = '{}'", proxy.url(""))));
    cards.devlease(&["ip", "fetch"]).ok();
    assert_eq!((origin.requests().len(), proxy.requests().len()), (1, 1));
}

#[test]
fn https_is_verified_against_the_entrys_ca_file() {
    let cards = Cards::new(1, "");
    cards.write("fft.bin", "fft");
    let serve = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem \
        -subj /CN=test -addext subjectAltName=IP:127.0.0.1 &&
        exec openssl s_server -WWW -accept 127.0.0.1:8443 -cert cert.pem -key key.pem";
    let mut server = cards.shell(serve).job();
    server.wait_for("ACCEPT");
    let url = "https://127.0.0.1:8443/fft.bin";
    cards.set_up("", &source(url, ""));
    assert_mentions(&cards.run("fpga,ip=fft").fails(), &[url, "certificate"]);
    let trusted = format!("ca_file = {:?}", cards.path("cert.pem"));
    cards.set_up("", &source(&url.replace("127.0.0.1", "localhost"), &trusted));
    assert_mentions(&cards.run("fpga,ip=fft").fails(), &["not valid for name"]);
    cards.set_up("", &source(url, &trusted));
    assert_eq!(cards.run("fpga,ip=fft").ok(), "c0=fft");
}

#[test]
fn retries_are_bounded_and_a_missing_file_gets_none() {
    for (status, requests) in [("500 Oops", 2), ("404 Not Found", 1)] {
        let (cards, server) = served(1, "retries = 1", |_, stream| reply(stream, status, "no"));
        let refusal = cards.run("fpga,ip=fft").fails();
        assert_mentions(&refusal, &[&server.url("fft.bin"), &status[..3]]);
        assert_eq!(server.requests().len(), requests);
    }
}

#[test]
fn a_file_with_another_hash_is_neither_loaded_nor_kept() {
    let (cards, _server) = served(1, "", |_, stream| reply(stream, "200 OK", "other"));
    assert_mentions(&cards.run("fpga,ip=fft").fails(), &[&sha256("other"), &sha256("fft")]);
    assert_eq!((cards.loads(), cached(&cards)), (String::new(), vec![]));
}

#[test]
fn a_server_that_never_answers_is_given_up_at_the_time_limit() {
    let (cards, _server) = served(1, "timeout = '300ms'", |_, stream| {
        let _ = io::copy(stream, &mut io::sink());
    });
    assert_mentions(&cards.run("fpga,ip=fft").fails(), &["timeout of 300ms"]);
}

#[test]
fn a_download_stops_at_the_size_limit_whether_or_not_its_length_is_announced() {
    for length in ["", "Content-Length: 2000000\r\n"] {
        let (cards, _server) = served(1, "", move |_, stream| {
            let _ = write!(stream, "HTTP/1.1 200 OK\r\n{length}\r\n");
            let _ = io::copy(&mut io::repeat(b'x'), stream);
        });
        assert_mentions(&cards.run("fpga,ip=fft").fails(), &["fft.bin", "max_ip_size"]);
        assert!(cached(&cards).is_empty());
    }
}

#[test]
fn a_killed_download_and_a_damaged_cache_are_both_fetched_again() {
    let (release, gate) = mpsc::channel::<()>();
    let (cards, server) = served(1, "", move |number, stream| {
        let _ = gate.recv();
        the_file(number, stream);
    });
    let mut killed = cards.launch("fpga,ip=fft");
    wait_until("it asks", || !server.requests().is_empty());
    killed.signal(Signal::KILL);
    killed.wait();
    drop(release);
    cards.devlease(&["ip", "fetch"]).ok();

    fs::write(&cached(&cards)[0], "FFT").unwrap();
    assert_eq!(cards.run("fpga,ip=fft").ok(), "c0=fft");
    assert_eq!((server.requests().len(), cached(&cards).len()), (3, 1));
}

#[test]
fn a_urls_secrets_reach_the_server_and_no_message() {
    let (cards, server) = served(1, "", |_, stream| reply(stream, "403 Forbidden", ""));
    let url = server.url("fft.bin?token=secret").replace("://", "://me:secret@");
    cards.set_up("", &source(&url, ""));
    let said = cards.run("fpga,ip=fft").fails()
        + &cards.devlease(&["ip", "list", "--json"]).ok()
        + &cards.syslog("").concat();
    assert!(said.contains("403") && !said.contains("secret"), "{said}");
    assert_mentions(&server.requests()[0], &["?token=secret", "Basic bWU6c2VjcmV0"]);
}

#[test]
fn a_relative_ca_file_or_a_url_without_a_hash_is_an_error_in_the_config() {
    let (cards, server) = served(1, "ca_file = 'ca.pem'", the_file);
    assert_mentions(&cards.run("fpga,ip=fft").fails(), &["ca.pem", "absolute"]);
    cards.set_up("", &format!("[[ip]]\nname = 'fft'\nurl = '{}'", server.url("fft.bin")));
    assert_mentions(&cards.run("fpga,ip=fft").fails(), &["config.toml", "sha256"]);
    assert!(server.requests().is_empty());
}

#[test]
fn fetch_fills_the_cache_remove_empties_it_and_list_downloads_nothing() {
    let (cards, server) = served(1, "", the_file);
    assert_mentions(&cards.devlease(&["ip", "list"]).ok(), &["fft", "not fetched"]);
    assert_mentions(&cards.devlease(&["ip", "fetch", "vadd"]).fails(), &["vadd", "[[ip]]"]);
    assert!(server.requests().is_empty());
    for name in ["fft", "FFT"] {
        assert_mentions(&cards.devlease(&["ip", "fetch", name]).ok(), &["fft"]);
    }
    assert_eq!(cards.run("fpga,ip=fft").ok(), "c0=fft");
    assert_eq!(server.requests().len(), 1);
    assert_mentions(&cards.devlease(&["ip", "remove", "fft"]).ok(), &["[[ip]]"]);
    assert!(cached(&cards).is_empty());
}

#[test]
fn explain_tells_any_user_of_a_download_without_making_it() {
    let (cards, server) = served(1, "", the_file);
    let args = ["explain", "fpga,ip=fft"];
    for mut explain in [cards.devlease(&args), cards.devlease_as_nobody(&args)] {
        assert_mentions(&explain.ok(), &["fft would be downloaded", "Would be granted"]);
    }
    assert_eq!(server.requests().len(), 0);
    cards.shell("umask 077; devlease ip fetch").ok();
    assert!(!cards.devlease_as_nobody(&args).ok().contains("downloaded"));
}

#[test]
fn a_password_does_not_follow_a_redirect_to_another_server() {
    let (cards, other) = served(1, "", the_file);
    let moved = format!("307 Moved\r\nLocation: {}", other.url("fft.bin"));
    let first = Server::new(&cards, move |_, stream| reply(stream, &moved, ""));
    cards.set_up("", &source(&first.url("a b.bin").replace("://", "://me:p%40ss@"), ""));
    assert_eq!(cards.run("fpga,ip=fft").ok(), "c0=fft");
    assert_mentions(&first.requests()[0], &["GET /a%20b.bin ", "Basic bWU6cEBzcw=="]);
    assert!(!other.requests()[0].contains("Basic"));
}

#[test]
fn a_download_needs_no_curl_and_keeps_only_the_capability_to_read_files() {
    let (release, gate) = mpsc::channel::<()>();
    let (cards, server) = served(1, "", move |number, stream| {
        let _ = gate.recv();
        the_file(number, stream);
    });
    cards.shell("for curl in $(which -a curl); do mount --bind /bin/false $curl; done").ok();
    let mut job = cards.launch("fpga,ip=fft");
    wait_until("it asks", || !server.requests().is_empty());
    let child = format!("cat /proc/$(cat /proc/{}/task/*/children | xargs)/status", job.pid());
    let lines = ["CapPrm:\t0000000000000004", "CapEff:\t0000000000000004", "NoNewPrivs:\t1"];
    assert_mentions(&cards.shell(&child).ok(), &lines);
    drop(release);
    assert_eq!(job.wait().ok(), "c0=fft");
}

#[test]
fn the_programs_that_start_containers_have_no_http_or_tls() {
    let has = |name: &str, text: &str| {
        let mut grep = std::process::Command::new("grep");
        grep.args(["-cF", text]).arg(program(name)).output().unwrap().status.success()
    };
    for text in ["/rustls-", "/ureq-"] {
        let found = ["devlease", "devlease-hook", "devlease-runtime"].map(|name| has(name, text));
        assert_eq!(found, [true, false, false], "{text}");
    }
}
