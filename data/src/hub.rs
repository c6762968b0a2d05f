//! Files from the Hugging Face Hub, kept in the cache that its Python client uses.

use std::io::{self, Read};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use ureq::tls::{RootCerts, TlsConfig};

use crate::{FileError, write_atomically};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HubError {
    #[error("`{0}` is no repository name; write it as OWNER/REPO")]
    Name(String),
    #[error(
        "`{file}` of {repository} is not in the cache, and HF_HUB_OFFLINE forbids a download; unset it, or give a file of your own"
    )]
    Offline { repository: String, file: String },
    #[error("{url} answers {status}; check the name, set HF_TOKEN for a private model, or give a file of your own")]
    Refused { url: String, status: u16 },
    #[error("cannot download {url}: {cause}; check the connection, or give a file of your own")]
    Network { url: String, cause: String },
    #[error(transparent)]
    File(#[from] FileError),
}

pub struct Hub {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub is_offline: bool,
    /// How long the server may send nothing.
    pub patience: Duration,
}

impl Hub {
    /// By `HF_ENDPOINT`, `HF_HUB_CACHE`, `HF_HOME`, `HF_TOKEN`, `HF_HUB_OFFLINE` and `HF_HUB_DOWNLOAD_TIMEOUT`.
    pub fn from_env() -> Self {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let folder = |name: &str| variable(name).map(PathBuf::from);
        let caches = folder("XDG_CACHE_HOME").unwrap_or(std::env::home_dir().unwrap_or_default().join(".cache"));
        let home = folder("HF_HOME").unwrap_or(caches.join("huggingface"));
        let is_true = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<NonZeroU32>().ok());
        Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            cache: folder("HF_HUB_CACHE").unwrap_or(home.join("hub")),
            token: variable("HF_TOKEN"),
            is_offline: variable("HF_HUB_OFFLINE").is_some_and(is_true),
            patience: Duration::from_secs(seconds.map_or(60, NonZeroU32::get).into()),
        }
    }

    /// The path of a repository's file, which is downloaded unless it is cached. All files of a repository come from
    /// one commit. `progress` gets the bytes so far, and of all.
    pub fn fetch(&self, repository: &str, file: &str, progress: impl FnMut(u64, u64)) -> Result<PathBuf, HubError> {
        let is_plain = |part: &str| {
            part.starts_with(char::is_alphanumeric)
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        if !repository.split_once('/').is_some_and(|(owner, name)| is_plain(owner) && is_plain(name)) {
            return Err(HubError::Name(repository.into()));
        }
        let folder = self.cache.join(format!("models--{}", repository.replace('/', "--")));
        let path_at = |commit: &str| folder.join("snapshots").join(commit).join(file);
        let known = std::fs::read_to_string(folder.join("refs/main")).ok().filter(|text| is_commit(text));
        if let Some(path) = known.as_deref().map(path_at).filter(|path| path.is_file()) {
            return Ok(path);
        }
        let url_at =
            |revision| format!("{}/{repository}/resolve/{revision}/{file}", self.endpoint.trim_end_matches('/'));
        // The cache also notes what a commit lacks, so that a rerun needs no network to learn that.
        let absence = known.as_ref().map(|commit| folder.join(".no_exist").join(commit).join(file));
        if absence.as_ref().is_some_and(|note| note.exists()) {
            return Err(HubError::Refused { url: url_at("main"), status: 404 });
        } else if self.is_offline {
            return Err(HubError::Offline { repository: repository.into(), file: file.into() });
        }
        let latest = self.latest_commit(&url_at("main"));
        if let (Err(HubError::Refused { status: 404, .. }), Some(note)) = (&latest, absence) {
            write_atomically(&note, |_| Ok(()))?;
        }
        let latest = latest?;
        let commit = known.unwrap_or(latest.clone());
        self.download(&url_at(if commit == latest { "main" } else { &commit }), path_at(&commit), progress)?;
        write_atomically(&folder.join("refs/main"), |file| file.write_all(commit.as_bytes()))?;
        Ok(path_at(&commit))
    }

    fn latest_commit(&self, url: &str) -> Result<String, HubError> {
        // The Hub names the commit in its own answer, not in that of the storage that it redirects to.
        let response = self.send(self.agent().head(url).config().max_redirects(0).build(), url)?;
        let commit = response.headers().get("x-repo-commit").and_then(|value| value.to_str().ok());
        let cause = "the answer names no commit, so a proxy gave it or the repository was renamed".into();
        commit.filter(|text| is_commit(text)).map(String::from).ok_or(HubError::Network { url: url.into(), cause })
    }

    fn download(&self, url: &str, path: PathBuf, mut progress: impl FnMut(u64, u64)) -> Result<(), HubError> {
        let body = self.send(self.agent().get(url), url)?.into_body();
        let (total, mut reader) = (body.content_length().unwrap_or(0), body.into_reader());
        let (mut done, mut block, mut broken) = (0, vec![0; 1 << 16], None);
        let written = write_atomically(&path, |file| {
            loop {
                let count = reader.read(&mut block).map_err(|error| io::Error::from(broken.insert(error).kind()))?;
                if count == 0 {
                    return Ok(());
                }
                file.write_all(&block[..count])?;
                done += count as u64;
                progress(done, total.max(done));
            }
        });
        match broken {
            Some(error) => Err(HubError::Network { url: url.into(), cause: error.to_string() }),
            None => Ok(written?),
        }
    }

    fn agent(&self) -> ureq::Agent {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = ureq::Agent::config_builder().tls_config(tls.build());
        config.timeout_connect(Some(Duration::from_secs(30))).timeout_per_read(Some(self.patience)).build().into()
    }

    fn send(
        &self,
        request: ureq::RequestBuilder<ureq::typestate::WithoutBody>,
        url: &str,
    ) -> Result<ureq::http::Response<ureq::Body>, HubError> {
        let request =
            self.token.iter().fold(request, |it, token| it.header("authorization", format!("Bearer {token}")));
        request.call().map_err(|error| match error {
            ureq::Error::StatusCode(status) => HubError::Refused { url: url.into(), status },
            other => HubError::Network { url: url.into(), cause: other.to_string() },
        })
    }
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
