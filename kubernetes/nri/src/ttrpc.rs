//! NRI's transport: two ttrpc connections, multiplexed on one socket.
//!
//! <https://github.com/containerd/ttrpc/blob/main/PROTOCOL.md> and
//! <https://github.com/containerd/nri/blob/main/pkg/net/multiplex/mux.go>

use std::io::{self, Read, Write};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use prost::Message;

/// The connection on which the engine calls us, and the one on which we call it.
const PLUGIN: u32 = 1;
const ENGINE: u32 = 2;

const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;

/// A message's length, its stream, its type and its flags.
const HEADER: usize = 10;
const MAX_MESSAGE: usize = 4 << 20;

/// gRPC's codes.
const UNKNOWN: i32 = 2;
const UNIMPLEMENTED: i32 = 12;

#[derive(Message)]
struct Request {
    #[prost(string, tag = "1")]
    service: String,
    #[prost(string, tag = "2")]
    method: String,
    #[prost(bytes, tag = "3")]
    payload: Vec<u8>,
    #[prost(int64, tag = "4")]
    timeout_nano: i64,
}

#[derive(Message)]
struct Response {
    #[prost(message, optional, tag = "1")]
    status: Option<Status>,
    #[prost(bytes, tag = "2")]
    payload: Vec<u8>,
}

#[derive(Message)]
struct Status {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(string, tag = "2")]
    message: String,
}

/// A call from the engine.
pub(crate) struct Call {
    stream: u32,
    pub(crate) method: String,
    pub(crate) payload: Vec<u8>,
    /// How long the engine waits for the answer, if it says.
    pub(crate) limit: Option<Duration>,
}

pub(crate) enum Answer {
    Done(Vec<u8>),
    Refused(String),
    Unimplemented,
}

pub(crate) struct Connection<S> {
    socket: S,
    /// What has come on each connection. A message may be cut into frames anywhere.
    unread: [Vec<u8>; 2],
}

impl<S: Read + Write> Connection<S> {
    pub(crate) fn new(socket: S) -> Self {
        Self { socket, unread: Default::default() }
    }

    /// Makes the one call that we have for the engine. Its calls may overtake the answer, so it is
    /// [`Self::next_call`] that reports a failure.
    pub(crate) fn call(&mut self, service: &str, method: &str, ask: &impl Message) -> Result<()> {
        let (service, method, payload) = (service.into(), method.into(), ask.encode_to_vec());
        self.send(ENGINE, 1, REQUEST, &Request { service, method, payload, timeout_nano: 0 })
    }

    /// Waits for the engine's next call. There is none once it has hung up.
    pub(crate) fn next_call(&mut self) -> Result<Option<Call>> {
        loop {
            if let Some((_, message)) = take_message(&mut self.unread[1])?
                && let Some(Status { code: 1.., message }) = Response::decode(&*message)?.status
            {
                bail!("the engine says: {message}");
            }
            if let Some((stream, message)) = take_message(&mut self.unread[0])? {
                let Request { method, payload, timeout_nano, .. } = Request::decode(&*message)?;
                let limit = u64::try_from(timeout_nano).ok().filter(|nanos| *nanos > 0);
                return Ok(Some(Call {
                    stream,
                    method,
                    payload,
                    limit: limit.map(Duration::from_nanos),
                }));
            }
            if !self.read_frame()? {
                return Ok(None);
            }
        }
    }

    pub(crate) fn answer(&mut self, call: &Call, answer: Answer) -> Result<()> {
        let (code, message, payload) = match answer {
            Answer::Done(payload) => (0, String::new(), payload),
            Answer::Refused(message) => (UNKNOWN, message, Vec::new()),
            Answer::Unimplemented => (UNIMPLEMENTED, call.method.clone(), Vec::new()),
        };
        let response = Response { status: Some(Status { code, message }), payload };
        self.send(PLUGIN, call.stream, RESPONSE, &response)
    }

    fn read_frame(&mut self) -> Result<bool> {
        let mut header = [0; 8];
        match self.socket.read_exact(&mut header) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(false),
            read => read?,
        }
        let (connection, length) = (number(&header), usize::try_from(number(&header[4..]))?);
        ensure!(
            [PLUGIN, ENGINE].contains(&connection) && length <= HEADER + MAX_MESSAGE,
            "it doesn't speak NRI"
        );
        let unread = &mut self.unread[usize::from(connection == ENGINE)];
        let start = unread.len();
        unread.resize(start + length, 0);
        self.socket.read_exact(&mut unread[start..])?;
        Ok(true)
    }

    fn send(&mut self, connection: u32, stream: u32, kind: u8, body: &impl Message) -> Result<()> {
        let body = body.encode_to_vec();
        let header =
            [&u32::try_from(body.len())?.to_be_bytes()[..], &stream.to_be_bytes(), &[kind, 0]];
        let mut frames = Vec::new();
        // The engine fails on a frame that doesn't fit the buffer of its read.
        for part in [header.concat(), body].iter().flat_map(|part| part.chunks(4096)) {
            frames.extend(connection.to_be_bytes());
            frames.extend(u32::try_from(part.len())?.to_be_bytes());
            frames.extend(part);
        }
        Ok(self.socket.write_all(&frames)?)
    }
}

/// The stream and the body of the first message in `unread`, once all of it has come.
fn take_message(unread: &mut Vec<u8>) -> Result<Option<(u32, Vec<u8>)>> {
    let Some(header) = unread.get(..HEADER) else { return Ok(None) };
    let (length, stream) = (usize::try_from(number(header))?, number(&header[4..]));
    ensure!(length <= MAX_MESSAGE, "a message is longer than ttrpc's limit of 4 MiB");
    let is_whole = unread.len() >= HEADER + length;
    Ok(is_whole.then(|| (stream, unread.drain(..HEADER + length).skip(HEADER).collect())))
}

fn number(bytes: &[u8]) -> u32 {
    u32::from_be_bytes(*bytes.first_chunk().expect("a header has whole numbers"))
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// A socket that reads back what is written to it.
    fn echo() -> Connection<VecDeque<u8>> {
        Connection::new(VecDeque::new())
    }

    #[test]
    fn a_call_of_many_frames_is_put_together() {
        let (mut connection, payload) = (echo(), vec![7; 10_000]);
        let request = Request { payload: payload.clone(), timeout_nano: 5, ..Request::default() };
        connection.send(PLUGIN, 3, REQUEST, &request).unwrap();
        let call = connection.next_call().unwrap().unwrap();
        assert_eq!((call.stream, call.limit), (3, Some(Duration::from_nanos(5))));
        assert_eq!(call.payload, payload);
        assert!(connection.next_call().unwrap().is_none());
    }

    #[test]
    fn a_failed_registration_and_another_protocol_are_errors() {
        let mut refusing = echo();
        let status = Some(Status { code: UNKNOWN, message: "bad index".into() });
        refusing.send(ENGINE, 1, RESPONSE, &Response { status, payload: Vec::new() }).unwrap();
        let other = Connection::new(VecDeque::from(*b"HTTP/1.1 400 Bad Request"));
        let errors = [refusing, other].map(|mut it| it.next_call().err().unwrap().to_string());
        assert_eq!(errors, ["the engine says: bad index", "it doesn't speak NRI"]);
    }

    #[test]
    fn fuzz_ttrpc_frames() {
        let mut sender = echo();
        sender.send(ENGINE, 1, RESPONSE, &Response::default()).unwrap();
        let request = Request { method: "Configure".into(), timeout_nano: 5, ..Request::default() };
        sender.send(PLUGIN, 3, REQUEST, &request).unwrap();
        devlease_fuzz::seeds([Vec::from(sender.socket)]).bytes(|bytes| {
            let mut connection = Connection::new(VecDeque::from(bytes.to_vec()));
            let calls = std::iter::from_fn(|| connection.next_call().ok()?);
            calls.inspect(|call| assert!(call.payload.len() < bytes.len())).count() > 0
        });
    }
}
