//! Waiting, in a browser. It polls the device itself, and a page has one thread.

use futures_channel::oneshot;

use super::Device;
use crate::Error;

#[derive(Clone, Copy, Default)]
pub(crate) struct Submission;

#[derive(Default)]
pub(crate) struct Pace(Option<oneshot::Receiver<()>>);

impl Pace {
    /// Ends with the submission that it was given before this one.
    pub async fn wait_behind(&mut self, device: &Device, _: Submission) -> Result<(), Error> {
        match self.0.replace(device.work_so_far()) {
            Some(earlier) => earlier.await.map_err(|_| device.lost()),
            None => Ok(()),
        }
    }
}

impl Device {
    pub(crate) fn submit(&self, commands: wgpu::CommandBuffer) -> Submission {
        self.queue.submit([commands]);
        Submission
    }

    /// Ends with all submitted work.
    pub(crate) async fn finish(&self) -> Result<(), Error> {
        self.work_so_far().await.map_err(|_| self.lost())
    }

    fn work_so_far(&self) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        self.queue.on_submitted_work_done(move || _ = sender.send(()));
        receiver
    }

    /// A page cannot block. The browser answers a mapping once its buffer is idle.
    pub(crate) fn wait_for(&self, _: Submission) -> Result<(), Error> {
        Ok(())
    }

    /// A browser raises no errors on a lost device. Its mappings fail instead.
    pub(super) fn is_known_lost(&self) -> bool {
        false
    }
}

/// Does `work` for each item, and then `meanwhile`.
pub(crate) async fn each_beside<I, T>(
    items: Vec<I>,
    work: impl AsyncFn(I) -> Result<T, Error>,
    meanwhile: impl Future<Output = Result<(), Error>>,
) -> Result<Vec<T>, Error> {
    let mut done = Vec::new();
    for item in items {
        done.push(work(item).await?);
    }
    meanwhile.await.map(|()| done)
}
