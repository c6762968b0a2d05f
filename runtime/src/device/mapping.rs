//! A buffer on its way to being mapped. A browser may take milliseconds to answer, so it pays to ask early.

use futures_channel::oneshot;
use wgpu::{Buffer, BufferAsyncError, MapMode};

use super::{Device, Submission};
use crate::Error;

pub(crate) struct Mapping {
    answer: oneshot::Receiver<Result<(), BufferAsyncError>>,
    last_use: Submission,
}

impl Mapping {
    /// Of a buffer that no submission after `last_use` touches.
    pub fn begin(buffer: &Buffer, mode: MapMode, last_use: Submission) -> Self {
        let (sender, answer) = oneshot::channel();
        buffer.map_async(mode, .., move |result| _ = sender.send(result));
        Self { answer, last_use }
    }

    pub async fn end(self, device: &Device) -> Result<(), Error> {
        device.wait_for(self.last_use)?;
        // Another thread's poll may be the one that runs the callback, so this waits for that too.
        self.answer.await.ok().and_then(Result::ok).ok_or_else(|| device.lost())
    }
}
