//! Files from the Hugging Face Hub, kept in the cache that its Python client uses.

mod request;

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use self::request::{Answer, header};
use crate::file::make_folder;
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
    #[error(
        "{url} answers {status}; check the name, log in or set HF_TOKEN for a private model, or give a file of your own"
    )]
    Refused { url: String, status: u16 },
    #[error("{url} keeps answering {status}; try again later, or give a file of your own")]
    Busy { url: String, status: u16 },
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
    /// The wait before a busy server is asked again. It doubles each time.
    pub pause: Duration,
}

/// One repository, from which all files come from the same commit.
pub struct Repository<'a> {
    hub: &'a Hub,
    name: String,
    folder: PathBuf,
    /// That of the first file.
    commit: Option<String>,
}

/// A file that the Hub has.
struct Remote {
    url: String,
    commit: String,
    size: Option<u64>,
}

impl Hub {
    /// By the variables and the stored token that the Hub's own client reads.
    pub fn from_env() -> Self {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let user = std::env::home_dir().unwrap_or_default();
        let expanded =
            |path: String| Path::new(&path).strip_prefix("~").map_or(path.clone().into(), |it| user.join(it));
        let folder = |name: &str| variable(name).map(expanded);
        let home =
            folder("HF_HOME").unwrap_or(folder("XDG_CACHE_HOME").unwrap_or(user.join(".cache")).join("huggingface"));
        let is_set = |name| variable(name).is_some_and(|it| ["1", "on", "yes", "true"].contains(&&*it.to_lowercase()));
        let stored_token = || std::fs::read_to_string(folder("HF_TOKEN_PATH").unwrap_or(home.join("token"))).ok();
        let token = variable("HF_TOKEN").or(variable("HUGGING_FACE_HUB_TOKEN")).or_else(stored_token);
        let token = token.map(|token| token.trim().to_owned());
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<NonZeroU32>().ok());
        Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            cache: folder("HF_HUB_CACHE").or(folder("HUGGINGFACE_HUB_CACHE")).unwrap_or(home.join("hub")),
            token: token.filter(|token| !token.is_empty() && !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            is_offline: is_set("HF_HUB_OFFLINE"),
            patience: Duration::from_secs(seconds.map_or(60, NonZeroU32::get).into()),
            pause: Duration::from_secs(1),
        }
    }

    pub fn repository(&self, name: &str) -> Result<Repository<'_>, HubError> {
        if !name.split_once('/').is_some_and(|(owner, name)| is_plain(owner) && is_plain(name)) {
            return Err(HubError::Name(name.into()));
        }
        let folder = self.cache.join(format!("models--{}", name.replace('/', "--")));
        Ok(Repository { hub: self, name: name.into(), folder, commit: None })
    }
}

impl Repository<'_> {
    /// The path of a file that needs no download.
    pub fn cached(&self, file: &str) -> Option<PathBuf> {
        Some(self.path("snapshots", &self.cached_commit()?, file)).filter(|path| is_complete(path))
    }

    /// The path of a file, which is downloaded unless it is cached. The first download is of the latest commit.
    /// `progress` gets the bytes so far, and of all.
    pub fn fetch(&mut self, file: &str, progress: impl FnMut(u64, u64)) -> Result<PathBuf, HubError> {
        if let Some(path) = self.cached(file) {
            self.commit = self.cached_commit();
            return Ok(path);
        }
        // The cache also notes what a commit lacks, so that a rerun needs no network to learn that.
        if !is_plain(file) || self.commit.as_ref().is_some_and(|commit| self.path(".no_exist", commit, file).exists()) {
            return Err(HubError::Refused { url: self.url("main", file), status: 404 });
        } else if self.hub.is_offline {
            return Err(HubError::Offline { repository: self.name.clone(), file: file.into() });
        }
        let remote = self.locate(file)?;
        let path = self.path("snapshots", &remote.commit, file);
        self.download(&remote, file, &path, progress)?;
        if self.commit.is_none() {
            write_atomically(&self.folder.join("refs/main"), |file| file.write_all(remote.commit.as_bytes()))?;
        }
        self.commit = Some(remote.commit);
        Ok(path)
    }

    fn locate(&self, file: &str) -> Result<Remote, HubError> {
        let mut url = self.url("main", file);
        let mut answer = self.hub.head(&url)?;
        if let Some(commit) = self.commit.as_ref().filter(|&commit| answer.commit.as_ref() != Some(commit)) {
            url = self.url(commit, file);
            answer = Answer { commit: Some(commit.clone()), ..self.hub.head(&url)? };
        }
        let Answer { response, commit } = answer;
        let status = response.status().as_u16();
        if let (404, Some(commit)) = (status, &commit) {
            write_atomically(&self.path(".no_exist", commit, file), |_| Ok(()))?;
        }
        let length = header(&response, "content-length").filter(|_| status == 200);
        let size = header(&response, "x-linked-size").or(length).and_then(|text| text.parse().ok());
        match commit {
            _ if status >= 400 => Err(HubError::Refused { url, status }),
            Some(commit) => Ok(Remote { url, commit, size }),
            None => Err(HubError::Network { url, cause: "the answer names no commit, so a proxy gave it".into() }),
        }
    }

    /// What has arrived stays in a file of its own, from which this run or a later one goes on.
    fn download(
        &self,
        remote: &Remote,
        file: &str,
        path: &Path,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<(), HubError> {
        let partial_path = self.folder.join("blobs").join(format!("{}-{file}.incomplete", remote.commit));
        let unwritable = |error: io::Error| FileError::new("write", &partial_path, error);
        let mut partial = open_locked(&partial_path).map_err(unwritable)?;
        // Another process may have finished it while this one waited for the lock.
        let mut furthest = partial.metadata().map_err(unwritable)?.len();
        while !is_complete(path) {
            let fault = self.go_on(remote, &mut partial, &partial_path, &mut progress)?;
            let length = partial.metadata().map_err(unwritable)?.len();
            match fault {
                None => {
                    partial.sync_all().and_then(|()| make_folder(path.parent().unwrap_or(path))).map_err(unwritable)?;
                    return Ok(std::fs::rename(&partial_path, path).map_err(unwritable)?);
                }
                Some(_) if length > furthest => furthest = length,
                Some(cause) => return Err(HubError::Network { url: remote.url.clone(), cause }),
            }
        }
        Ok(())
    }

    /// Asks for what `partial` lacks, and gives the reason if it is still not whole.
    fn go_on(
        &self,
        remote: &Remote,
        partial: &mut File,
        path: &Path,
        progress: &mut impl FnMut(u64, u64),
    ) -> Result<Option<String>, HubError> {
        let unwritable = |error: io::Error| FileError::new("write", path, error);
        let had = partial.metadata().map_err(unwritable)?.len();
        let mut answer = self.hub.get(&remote.url, had)?;
        if answer.response.status() == 416 {
            answer = self.hub.get(&remote.url, 0)?;
        }
        let (status, body) = (answer.response.status().as_u16(), answer.response.into_body());
        if !matches!(status, 200 | 206) {
            return Err(HubError::Refused { url: remote.url.clone(), status });
        } else if answer.commit.is_some_and(|commit| commit != remote.commit) {
            return Ok(Some("the repository has just changed".into()));
        }
        // A server may ignore the range, and send all.
        let mut done = if status == 206 { had } else { 0 };
        partial.set_len(done).and_then(|()| partial.seek(io::SeekFrom::End(0))).map_err(unwritable)?;
        let total = remote.size.or(body.content_length().map(|rest| done + rest));
        let (mut reader, mut block) = (body.into_reader(), vec![0; 1 << 16]);
        loop {
            match reader.read(&mut block) {
                Ok(0) if done == 0 => return Ok(Some("the answer is empty".into())),
                Ok(0) => return Ok(total.filter(|&it| it != done).map(|it| format!("{done} bytes came, not {it}"))),
                Ok(count) => {
                    partial.write_all(&block[..count]).map_err(unwritable)?;
                    done += count as u64;
                    progress(done, total.unwrap_or(0).max(done));
                }
                Err(error) => return Ok(Some(error.to_string())),
            }
        }
    }

    fn cached_commit(&self) -> Option<String> {
        let latest = || Some(std::fs::read_to_string(self.folder.join("refs/main")).ok()?.trim().to_owned());
        self.commit.clone().or_else(latest).filter(|text| is_commit(text))
    }

    fn path(&self, kind: &str, commit: &str, file: &str) -> PathBuf {
        self.folder.join(kind).join(commit).join(file)
    }

    fn url(&self, revision: &str, file: &str) -> String {
        format!("{}/{}/resolve/{revision}/{file}", self.hub.endpoint.trim_end_matches('/'), self.name)
    }
}

fn open_locked(path: &Path) -> io::Result<File> {
    make_folder(path.parent().unwrap_or(path))?;
    let file = File::options().create(true).truncate(false).write(true).open(path)?;
    file.lock().map(|()| file)
}

fn is_complete(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.len() > 0)
}

fn is_plain(name: &str) -> bool {
    name.starts_with(char::is_alphanumeric) && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
