//! A Hub that redirects to its storage on another port, and a SOCKS proxy.

use std::collections::{HashMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

pub const OLD: &str = "0123456789abcdef0123456789abcdef01234567";
pub const NEW: &str = "fedcba9876543210fedcba9876543210fedcba98";

/// What the storage does in place of its next answer.
#[derive(Clone, Copy)]
pub enum Fault {
    /// With no content.
    Status(u16),
    /// Hangs up after this many bytes.
    Cut(usize),
    /// Before any header.
    HangUp,
    Stall,
    NoRanges,
}

#[derive(Clone)]
pub struct Request {
    pub is_to_storage: bool,
    pub path: String,
    pub token: Option<String>,
    pub start: usize,
}

#[derive(Default)]
struct State {
    latest: &'static str,
    /// By `/COMMIT/FILE`.
    files: HashMap<String, Vec<u8>>,
    faults: VecDeque<Fault>,
    requests: Vec<Request>,
    stalled: Vec<TcpStream>,
}

pub struct Mock {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub fn start() -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, storage] = listeners.each_ref().map(|it| format!("http://{}", it.local_addr().unwrap()));
        let state = Arc::<Mutex<State>>::default();
        for (listener, is_storage) in listeners.into_iter().zip([false, true]) {
            let (state, storage) = (state.clone(), storage.clone());
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let (request, mut state) = (read(&stream, is_storage), state.lock().unwrap());
                    state.requests.push(request.clone());
                    if is_storage { state.send(&request, stream) } else { state.resolve(&request, &storage, &stream) }
                }
            });
        }
        Self { endpoint, state }
    }

    pub fn commit(&self, commit: &'static str, files: &[(&str, &[u8])]) {
        let mut state = self.state.lock().unwrap();
        state.latest = commit;
        state.files.extend(files.iter().map(|(name, bytes)| (format!("/{commit}/{name}"), bytes.to_vec())));
    }

    pub fn fail_with(&self, faults: impl IntoIterator<Item = Fault>) {
        self.state.lock().unwrap().faults.extend(faults);
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().unwrap().requests.clone()
    }
}

impl State {
    fn resolve(&self, request: &Request, storage: &str, stream: &TcpStream) {
        if let Some(rest) = request.path.strip_prefix("/former/name") {
            return answer(stream, 307, &format!("location: /owner/repo{rest}\r\n"), 0, &[]);
        }
        if request.path.ends_with("/alias") {
            return answer(stream, 307, "location: weights\r\n", 0, &[]);
        }
        let path = request.path.strip_prefix("/owner/repo/resolve").unwrap().replace("main", self.latest);
        let commit = format!("x-repo-commit: {}\r\n", &path[1..41]);
        match self.files.get(&path).map(Vec::len) {
            Some(size) => {
                answer(stream, 302, &format!("{commit}x-linked-size: {size}\r\nlocation: {storage}{path}\r\n"), 0, &[])
            }
            None => answer(stream, 404, &commit, 0, &[]),
        }
    }

    fn send(&mut self, request: &Request, stream: TcpStream) {
        let whole = &self.files[&request.path];
        let (status, rest) = (if request.start > 0 { 206 } else { 200 }, &whole[request.start..]);
        match self.faults.pop_front() {
            None => answer(&stream, status, "", rest.len(), rest),
            Some(Fault::Status(status)) => answer(&stream, status, "", 0, &[]),
            Some(Fault::Cut(sent)) => answer(&stream, status, "", rest.len(), &rest[..sent]),
            Some(Fault::HangUp) => {}
            Some(Fault::NoRanges) => answer(&stream, 200, "", whole.len(), whole),
            Some(Fault::Stall) => {
                answer(&stream, status, "", rest.len(), &[]);
                self.stalled.push(stream);
            }
        }
    }
}

fn read(stream: &TcpStream, is_to_storage: bool) -> Request {
    let head = Vec::from_iter(BufReader::new(stream).lines().map_while(Result::ok).take_while(|it| !it.is_empty()));
    let header = |start: &str| head.iter().find_map(|line| line.strip_prefix(start));
    let start = header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    let (path, token) = (head[0].split(' ').nth(1).unwrap().into(), header("authorization: ").map(String::from));
    Request { is_to_storage, path, token, start }
}

fn answer(mut stream: &TcpStream, status: u16, headers: &str, length: usize, body: &[u8]) {
    let head = format!("HTTP/1.1 {status} Mock\r\nconnection: close\r\n{headers}content-length: {length}\r\n\r\n");
    stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
}

/// Its address, and a message for each connection. It connects only to ports of the loopback interface.
pub fn socks_proxy() -> (String, mpsc::Receiver<()>) {
    let (listener, (sender, tunnels)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let address = format!("socks5://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let (mut greeting, mut request) = ([0; 2], [0; 10]);
            client.read_exact(&mut greeting).unwrap();
            client.read_exact(&mut vec![0; greeting[1].into()]).unwrap();
            client.write_all(&[5, 0]).and_then(|()| client.read_exact(&mut request)).unwrap();
            let server =
                TcpStream::connect((Ipv4Addr::LOCALHOST, u16::from_be_bytes([request[8], request[9]]))).unwrap();
            sender.send(()).unwrap();
            client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
            for (from, to) in [(&client, &server), (&server, &client)] {
                let [mut from, mut to] = [from, to].map(|stream| stream.try_clone().unwrap());
                thread::spawn(move || std::io::copy(&mut from, &mut to));
            }
        }
    });
    (address, tunnels)
}
