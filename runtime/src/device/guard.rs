//! Turns wgpu's failures into values.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use tenure_core::Bytes;
use wgpu::ErrorFilter;

use super::Device;
use crate::Error;

const FILTERS: [ErrorFilter; 3] = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];

impl Device {
    /// Does `work`, and gives as an error what wgpu would otherwise panic with.
    ///
    /// No error scope stays open while the work waits. A page uses its device meanwhile, and its faults are its own.
    pub(crate) async fn guarded<T>(
        &self,
        planned: Bytes,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let (mut work, mut faults) = (pin!(work), Faults::default());
        let result = poll_fn(|context| {
            faults.take_answered();
            let scopes = FILTERS.map(|filter| self.device.push_error_scope(filter));
            let progress = work.as_mut().poll(context);
            for scope in scopes.into_iter().rev() {
                faults.asked.push_back(Box::pin(scope.pop()));
            }
            progress
        })
        .await;
        match faults.gravest().await {
            Some(wgpu::Error::OutOfMemory { .. }) => Err(Error::OutOfMemory { device: self.to_string(), planned }),
            // All that is made on a lost device is invalid, which is no fault of the plan.
            Some(_) if self.is_known_lost() => Err(self.lost()),
            Some(other) => Err(Error::Driver(other.to_string())),
            None => result,
        }
    }
}

/// What the closed scopes have caught. A browser tells it some time later.
#[derive(Default)]
struct Faults {
    asked: VecDeque<Pin<Box<dyn Future<Output = Option<wgpu::Error>>>>>,
    found: Option<wgpu::Error>,
}

impl Faults {
    /// Keeps long work from gathering answers. They wake nobody, or each would open scopes anew.
    fn take_answered(&mut self) {
        let mut context = Context::from_waker(Waker::noop());
        while let Some(Poll::Ready(answer)) = self.asked.front_mut().map(|it| it.as_mut().poll(&mut context)) {
            self.asked.pop_front();
            self.keep(answer);
        }
    }

    async fn gravest(mut self) -> Option<wgpu::Error> {
        while let Some(answer) = self.asked.pop_front() {
            self.keep(answer.await);
        }
        self.found
    }

    /// The first, or a failed allocation, since that makes all that follows invalid.
    fn keep(&mut self, answer: Option<wgpu::Error>) {
        if self.found.is_none() || matches!(answer, Some(wgpu::Error::OutOfMemory { .. })) {
            self.found = answer;
        }
    }
}
