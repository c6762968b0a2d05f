//! Waiting and threads, outside a browser. Here a wait blocks, so each future is ready at its first poll.

use rayon::prelude::*;
use wgpu::wgt::PollType;

use super::Device;
use crate::Error;

/// The default comes before all that are made.
#[derive(Clone, Copy, Default)]
pub(crate) struct Submission(u64);

#[derive(Default)]
pub(crate) struct Pace(Option<Submission>);

impl Pace {
    /// Ends with the submission that it was given before this one.
    pub async fn wait_behind(&mut self, device: &Device, newest: Submission) -> Result<(), Error> {
        self.0.replace(newest).map_or(Ok(()), |earlier| device.wait_for(earlier))
    }
}

impl Device {
    pub(crate) fn submit(&self, commands: wgpu::CommandBuffer) -> Submission {
        // Only the core tells the number that its `poll` takes.
        let submitted = self.queue.as_core().zip(commands.as_core()).and_then(|(queue, it)| queue.submit(&[it]));
        Submission(submitted.unwrap_or_default())
    }

    /// Ends with all submitted work, and the mappings that follow it.
    pub(crate) async fn finish(&self) -> Result<(), Error> {
        self.poll(PollType::wait_indefinitely())
    }

    /// Ends with this submission, while the device works on at later ones.
    pub(crate) fn wait_for(&self, submission: Submission) -> Result<(), Error> {
        self.poll(PollType::Wait { submission_index: Some(submission.0), timeout: None })
    }

    pub(super) fn is_known_lost(&self) -> bool {
        self.device.as_core().is_some_and(|core| !core.is_valid())
    }

    fn poll(&self, how: PollType<u64>) -> Result<(), Error> {
        // `wgpu::Device::poll` panics where the device is lost.
        let polled = self.device.as_core().map(|core| core.poll(how));
        polled.and_then(Result::ok).map(drop).ok_or_else(|| self.lost())
    }
}

/// Does `work` for each item on other threads, while this one does `meanwhile`.
pub(crate) async fn each_beside<I: Send, T: Send>(
    items: Vec<I>,
    work: impl Sync + AsyncFn(I) -> Result<T, Error>,
    meanwhile: impl Future<Output = Result<(), Error>>,
) -> Result<Vec<T>, Error> {
    let mut done = Ok(Vec::new());
    rayon::in_place_scope(|scope| {
        scope.spawn(|_| done = items.into_par_iter().map(|item| pollster::block_on(work(item))).collect());
        pollster::block_on(meanwhile)
    })?;
    done
}
