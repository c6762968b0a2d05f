//! Downloads, from a mock of the Hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

use tenure::data::hub::{Hub, HubError};

use crate::cli::{assert_fails, command, json_of};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Redirects to its storage as the Hub does. `cut` ends before the length that it states, and `stalled` falls silent.
fn hub(cache: &Path) -> Hub {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut silent = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let head =
                Vec::from_iter(BufReader::new(&stream).lines().map_while(Result::ok).take_while(|it| !it.is_empty()));
            let path = head[0].split(' ').nth(1).unwrap();
            let (status, rest) = match (path, path.strip_prefix("/owner/repo/resolve/main/")) {
                (_, Some("config.json")) => ("404 Not Found", "content-length: 0\r\n\r\n".into()),
                (_, Some(file)) => {
                    ("302 Found", format!("x-repo-commit: {COMMIT}\r\nlocation: /{file}\r\ncontent-length: 0\r\n\r\n"))
                }
                ("/whole", _) => ("200 OK", "content-length: 7\r\n\r\nweights".into()),
                ("/cut" | "/stalled" | "/model.safetensors", _) => {
                    ("200 OK", "content-length: 70\r\n\r\nweights".into())
                }
                _ => ("404 Not Found", "content-length: 0\r\n\r\n".into()),
            };
            write!(stream, "HTTP/1.1 {status}\r\nconnection: close\r\n{rest}").unwrap();
            silent.extend((path == "/stalled").then_some(stream));
        }
    });
    Hub { endpoint, cache: cache.into(), token: None, is_offline: false, patience: Duration::from_secs(60) }
}

#[test]
fn a_download_lands_in_the_standard_cache_and_is_found_offline() {
    let cache = tempfile::tempdir().unwrap();
    let (hub, mut reported) = (hub(cache.path()), None);
    let path = hub.fetch("owner/repo", "whole", |done, total| reported = Some((done, total))).unwrap();
    assert_eq!(path, cache.path().join(format!("models--owner--repo/snapshots/{COMMIT}/whole")));
    assert_eq!((std::fs::read(&path).unwrap(), reported), (b"weights".to_vec(), Some((7, 7))));
    let offline = Hub { is_offline: true, ..hub };
    assert_eq!(offline.fetch("owner/repo", "whole", |_, _| {}).unwrap(), path);
    assert!(matches!(offline.fetch("owner/repo", "other", |_, _| {}), Err(HubError::Offline { .. })));
}

#[test]
fn a_broken_download_leaves_no_file() {
    let cache = tempfile::tempdir().unwrap();
    let hub = hub(cache.path());
    assert!(matches!(hub.fetch("owner/repo", "cut", |_, _| {}), Err(HubError::Network { .. })));
    let impatient = Hub { patience: Duration::from_millis(300), ..self::hub(cache.path()) };
    let stalled = impatient.fetch("owner/repo", "stalled", |_, _| {}).unwrap_err().to_string();
    assert!(stalled.contains("timeout") && stalled.contains("check the connection"), "{stalled}");
    assert_eq!(cache.path().join("models--owner--repo/snapshots").join(COMMIT).read_dir().unwrap().count(), 0);
    assert!(matches!(hub.fetch("owner/absent", "whole", |_, _| {}), Err(HubError::Refused { status: 404, .. })));
    assert!(matches!(hub.fetch("../repo", "whole", |_, _| {}), Err(HubError::Name(_))));
}

#[test]
fn without_a_network_only_a_warm_cache_serves() {
    let cache = tempfile::tempdir().unwrap();
    let (hub, closed) = (hub(cache.path()), TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    let run = |endpoint: &str| {
        let mut run = command("run inception-regressor photos/cat.jpg --weights hf:owner/repo --output branches.3.0");
        run.env("HF_ENDPOINT", endpoint).env("HF_HUB_CACHE", cache.path()).env_remove("HF_HUB_OFFLINE");
        run
    };
    let (unreachable, repository) = (format!("http://{closed}"), cache.path().join("models--owner--repo"));
    for endpoint in [&unreachable, &hub.endpoint] {
        assert_fails(&mut run(endpoint), 1, "check the connection, or give a file of your own");
    }
    assert_fails(run(&unreachable).env("HF_HUB_OFFLINE", "1"), 1, "is not in the cache, and HF_HUB_OFFLINE forbids");
    let snapshot = repository.join("snapshots").join(COMMIT);
    assert_eq!(snapshot.read_dir().unwrap().count(), 0);

    hub.fetch("owner/repo", "whole", |_, _| {}).unwrap();
    crate::weights::save(&snapshot.join("model.safetensors"), crate::weights::state_dict());
    assert_eq!(json_of(&mut run(&hub.endpoint)), json_of(&mut run(&unreachable)));
}
