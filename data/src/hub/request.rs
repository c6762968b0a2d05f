//! One request to the Hub, with its redirects and retries.

use std::io::ErrorKind;
use std::time::Duration;

use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};

use super::{Hub, HubError, is_commit};

const MOST_REDIRECTS: usize = 10;
const RETRIES: u32 = 5;
const HANG_UPS: [ErrorKind; 3] = [ErrorKind::UnexpectedEof, ErrorKind::ConnectionReset, ErrorKind::ConnectionAborted];
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct Answer {
    pub response: Response<ureq::Body>,
    /// The Hub names it in its own answer, not in that of the storage that it redirects to.
    pub commit: Option<String>,
}

pub(super) fn header<'a>(response: &'a Response<ureq::Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

impl Hub {
    /// The first answer that names a commit, or else the last.
    pub(super) fn head(&self, url: &str) -> Result<Answer, HubError> {
        self.follow(&Method::HEAD, url, 0)
    }

    /// Asks for the bytes from `start` on.
    pub(super) fn get(&self, url: &str, start: u64) -> Result<Answer, HubError> {
        self.follow(&Method::GET, url, start)
    }

    fn follow(&self, method: &Method, first: &str, start: u64) -> Result<Answer, HubError> {
        let (mut url, mut commit) = (first.to_owned(), None);
        for _ in 0..=MOST_REDIRECTS {
            // A storage's address holds a signature, so messages name the first.
            let response = self.patiently(method, &url, start, first)?;
            commit = commit.or(header(&response, "x-repo-commit").filter(|it| is_commit(it)).map(String::from));
            let goes_on = response.status().is_redirection() && (method == Method::GET || commit.is_none());
            match header(&response, "location").filter(|_| goes_on) {
                Some(location) => url = resolved(location, &url),
                None => return Ok(Answer { response, commit }),
            }
        }
        Err(HubError::Network { url: first.into(), cause: "it redirects without end".into() })
    }

    fn patiently(&self, method: &Method, url: &str, start: u64, shown: &str) -> Result<Response<ureq::Body>, HubError> {
        let mut retries = 0;
        loop {
            let asked = match self.send(method, url, start) {
                Err(ureq::Error::Io(error)) if HANG_UPS.contains(&error.kind()) && retries < RETRIES => None,
                Err(error) => return Err(HubError::Network { url: shown.into(), cause: error.to_string() }),
                Ok(response) if response.status() != 429 && !response.status().is_server_error() => {
                    return Ok(response);
                }
                Ok(response) if retries == RETRIES => {
                    return Err(HubError::Busy { url: shown.into(), status: response.status().as_u16() });
                }
                Ok(response) => {
                    header(&response, "retry-after").and_then(|it| it.parse().ok()).map(Duration::from_secs)
                }
            };
            std::thread::sleep(asked.unwrap_or(self.pause * (1 << retries)).min(LONGEST_PAUSE));
            retries += 1;
        }
    }

    fn send(&self, method: &Method, url: &str, start: u64) -> Result<Response<ureq::Body>, ureq::Error> {
        let mut request = Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        if let Some(token) = self.token.as_ref().filter(|_| origin(url) == origin(&self.endpoint)) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        #[expect(
            deprecated,
            reason = "it lacks post-quantum key exchange, and the other provider takes a minute to build"
        )]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_per_read(Some(self.patience))
            .http_status_as_error(false)
            .max_redirects(0);
        ureq::Agent::from(config.build()).run(request.body(())?)
    }
}

/// A redirect's `location`, which may be relative to `base`.
fn resolved(location: &str, base: &str) -> String {
    let folder = base.split('?').next().and_then(|path| path.rsplit_once('/')).map_or(base, |it| it.0);
    match origin(location) {
        Some(_) => location.into(),
        None if location.starts_with('/') => origin(base).unwrap_or_default() + location,
        None => format!("{folder}/{location}"),
    }
}

/// The scheme, host and port.
fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    Some(format!("{}://{}", uri.scheme()?, uri.authority()?))
}
