//! Downloads, from a mock of the Hub on the loopback interface.

mod mock;

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use tenure::data::hub::{Hub, HubError};

use self::mock::{Fault, Mock, NEW, OLD};
use crate::cli::{assert_fails, command, json_of};
use crate::generate;
use crate::weights::{save, save_in_shards, state_dict};

const CONTENT: &[u8] = b"the bytes of some weights";

struct Scene {
    mock: Mock,
    hub: Hub,
    home: tempfile::TempDir,
}

impl Scene {
    fn new() -> Self {
        let (mock, home) = (Mock::start(), tempfile::tempdir().unwrap());
        mock.commit(OLD, &[("weights", CONTENT), ("config", b"old")]);
        let (endpoint, cache, token) = (mock.endpoint.clone(), home.path().join("hub"), Some("secret".into()));
        let (patience, pause) = (Duration::from_secs(60), Duration::from_millis(1));
        Self { mock, hub: Hub { endpoint, cache, token, is_offline: false, patience, pause }, home }
    }

    fn fetch(&self, file: &str) -> Result<Vec<u8>, HubError> {
        self.hub.repository("owner/repo")?.fetch(file, |_, _| {}).map(|path| fs::read(path).unwrap())
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.hub.cache.join("models--owner--repo").join(path)
    }

    /// Commits the files of a folder.
    fn publish(&self, folder: &Path, names: &[&str]) {
        let contents = Vec::from_iter(names.iter().map(|name| fs::read(folder.join(name)).unwrap()));
        self.mock.commit(NEW, &Vec::from_iter(names.iter().copied().zip(contents.iter().map(Vec::as_slice))));
    }

    fn with_weights(self) -> Self {
        save(&self.home.path().join("model.safetensors"), state_dict());
        self.publish(self.home.path(), &["model.safetensors"]);
        self
    }

    fn run(&self, endpoint: &str) -> Command {
        self.command_at(
            endpoint,
            "run inception-regressor photos/cat.jpg --weights hf:owner/repo --output branches.3.0",
        )
    }

    fn command_at(&self, endpoint: &str, arguments: &str) -> Command {
        let mut run = command(arguments);
        let is_setting = |name: &str| name.starts_with("HF_") || name.to_lowercase().ends_with("_proxy");
        for name in std::env::vars().map(|it| it.0).filter(|name| is_setting(name)).chain(["HF_HUB_OFFLINE".into()]) {
            run.env_remove(name);
        }
        run.env("HF_ENDPOINT", endpoint).env("HF_HOME", self.home.path());
        run
    }
}

fn closed_endpoint() -> String {
    format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap())
}

#[test]
fn a_download_lands_in_the_standard_cache_and_is_found_offline() {
    let (mut scene, mut reported) = (Scene::new(), None);
    let path = scene.hub.repository("owner/repo").unwrap().fetch("weights", |done, all| reported = Some((done, all)));
    assert_eq!((path.unwrap(), reported), (scene.cached(&format!("snapshots/{OLD}/weights")), Some((25, 25))));
    scene.hub.is_offline = true;
    assert_eq!(scene.fetch("weights").unwrap(), CONTENT);
    assert!(matches!(scene.fetch("config"), Err(HubError::Offline { .. })));
    assert!(matches!(scene.hub.repository("../repo").err(), Some(HubError::Name(_))));
}

#[test]
fn the_token_follows_a_renamed_repository_but_not_to_the_storage() {
    let scene = Scene::new();
    let path = scene.hub.repository("former/name").unwrap().fetch("weights", |_, _| {}).unwrap();
    assert_eq!(fs::read(path).unwrap(), CONTENT);
    let requests = scene.mock.requests();
    assert!(requests.iter().any(|it| it.is_to_storage) && requests.iter().any(|it| it.path.starts_with("/owner/")));
    assert!(requests.iter().all(|it| (it.token.as_deref() == Some("Bearer secret")) != it.is_to_storage));
}

#[test]
fn a_relative_redirect_is_followed() {
    assert_eq!(Scene::new().fetch("alias").unwrap(), CONTENT);
}

#[test]
fn a_busy_server_is_asked_again_but_not_without_end() {
    let scene = Scene::new();
    scene.mock.fail_with([429, 503, 500].map(Fault::Status).into_iter().chain([Fault::HangUp]));
    assert_eq!(scene.fetch("weights").unwrap(), CONTENT);
    scene.mock.fail_with([Fault::Status(502); 6]);
    assert!(matches!(scene.fetch("config"), Err(HubError::Busy { status: 502, .. })));
}

#[test]
fn a_broken_download_goes_on_where_it_stopped_also_in_a_later_run() {
    let mut scene = Scene::new();
    scene.hub.patience = Duration::from_millis(500);
    scene.mock.fail_with([Fault::Cut(4), Fault::Cut(6), Fault::Stall]);
    let stalled = scene.fetch("weights").unwrap_err().to_string();
    assert!(stalled.contains("timeout") && stalled.contains("check the connection"), "{stalled}");
    assert!(!scene.cached("snapshots").exists());
    assert_eq!(scene.fetch("weights").unwrap(), CONTENT);
    let starts = scene.mock.requests().into_iter().filter(|it| it.is_to_storage).map(|it| it.start);
    assert_eq!(Vec::from_iter(starts), [0, 4, 10, 10]);

    scene.mock.fail_with([Fault::Cut(1), Fault::NoRanges]);
    assert_eq!(scene.fetch("config").unwrap(), b"old");
}

#[test]
fn an_empty_answer_is_not_cached() {
    let scene = Scene::new();
    scene.mock.fail_with([Fault::Status(200)]);
    assert!(scene.fetch("weights").unwrap_err().to_string().contains("the answer is empty"));
    assert_eq!(scene.fetch("weights").unwrap(), CONTENT);
}

#[test]
fn a_deleted_file_comes_from_the_latest_commit() {
    let scene = Scene::new();
    scene.fetch("weights").unwrap();
    scene.mock.commit(NEW, &[("weights", b"newer")]);
    assert_eq!(scene.fetch("weights").unwrap(), CONTENT);
    fs::remove_file(scene.cached(&format!("snapshots/{OLD}/weights"))).unwrap();
    assert_eq!(scene.fetch("weights").unwrap(), b"newer");
    assert_eq!(fs::read_to_string(scene.cached("refs/main")).unwrap(), NEW);
}

#[test]
fn a_missing_file_is_noted_only_under_the_commit_that_lacks_it() {
    let scene = Scene::new();
    let mut repository = scene.hub.repository("owner/repo").unwrap();
    repository.fetch("weights", |_, _| {}).unwrap();
    scene.mock.commit(NEW, &[("weights", b"newer")]);
    assert!(matches!(scene.fetch("config"), Err(HubError::Refused { status: 404, .. })));
    let is_noted = |commit: &str| scene.cached(&format!(".no_exist/{commit}/config")).exists();
    assert_eq!([OLD, NEW].map(is_noted), [false, true]);
    // The weights in hand get the config that belongs to them.
    assert_eq!(fs::read(repository.fetch("config", |_, _| {}).unwrap()).unwrap(), b"old");
}

#[test]
fn without_a_network_only_a_warm_cache_serves() {
    let (scene, closed) = (Scene::new().with_weights(), closed_endpoint());
    assert_fails(&mut scene.run(&closed), 1, "check the connection, or give a file of your own");
    assert_fails(scene.run(&closed).env("HF_HUB_OFFLINE", "1"), 1, "is not in the cache, and HF_HUB_OFFLINE forbids");
    assert_eq!(json_of(&mut scene.run(&scene.mock.endpoint)), json_of(&mut scene.run(&closed)));
}

#[test]
fn the_stored_token_is_sent_and_a_socks_proxy_is_used() {
    let (scene, (proxy, tunnels)) = (Scene::new().with_weights(), mock::socks_proxy());
    fs::write(scene.home.path().join("token"), "stored\n").unwrap();
    json_of(scene.run(&scene.mock.endpoint).env("ALL_PROXY", proxy));
    let requests = scene.mock.requests();
    assert_eq!((requests[0].token.as_deref(), tunnels.try_iter().count()), (Some("Bearer stored"), requests.len()));
}

#[test]
fn weights_in_shards_are_fetched_and_then_found_offline() {
    let scene = Scene::new();
    scene.publish(scene.home.path(), &save_in_shards(scene.home.path()));
    let expected = json_of(&mut scene.run(&scene.mock.endpoint));
    assert_eq!(json_of(scene.run(&closed_endpoint()).env("HF_HUB_OFFLINE", "1")), expected);
}

#[test]
fn a_language_model_is_planned_from_its_config_and_generates_offline_once_it_has_run() {
    let (scene, folder) = (Scene::new(), Path::new(generate::MODEL));
    let names = Vec::from_iter(folder.read_dir().unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()));
    scene.publish(folder, &Vec::from_iter(names.iter().map(String::as_str)));
    let command = |arguments| scene.command_at(&scene.mock.endpoint, arguments);
    json_of(&mut command("plan hf:owner/repo"));
    assert!(scene.mock.requests().iter().all(|request| request.path.ends_with("config.json")));
    for is_offline in ["0", "1"] {
        let reply = json_of(command("generate hf:owner/repo Hello --max-tokens 24").env("HF_HUB_OFFLINE", is_offline));
        assert_eq!(reply["tokens"], generate::expected()["tokens"]);
    }
}
