//! Notices and progress bars on stderr. A bar is drawn only on a terminal, and goes when it is dropped.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::TERM_SIGNALS;

use super::words::Flags;
use crate::monitor::{Monitor, Notice, Progress, Unit};

#[derive(Default)]
pub struct Terminal(MultiProgress);

impl Monitor for Terminal {
    fn notice(&self, notice: Notice) {
        self.0.suspend(|| eprintln!("{}", notice.worded(&Flags)));
    }

    fn begin(&self, task: &str, unit: Unit) -> Box<dyn Progress> {
        let template = match unit {
            Unit::Nothing => "{spinner} {msg}, {elapsed}",
            Unit::Items => "{spinner} {msg} {wide_bar} {pos}/{len}, {elapsed}",
            Unit::Photos => "{spinner} {msg} {wide_bar} {pos}/{len}, {per_sec:1}, {eta} left",
            Unit::Bytes => "{spinner} {msg} {wide_bar} {bytes}/{total_bytes}, {eta} left",
        };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar =
            ProgressBar::new(0).with_style(style).with_message(task.to_owned()).with_finish(ProgressFinish::AndClear);
        let bar = self.0.add(bar);
        bar.enable_steady_tick(Duration::from_millis(200));
        Box::new(bar)
    }

    /// Set by the first Ctrl-C, or by a scheduler's SIGTERM. A second ends the process at once.
    fn stop_flag(&self) -> std::io::Result<Arc<AtomicBool>> {
        let flag = Arc::<AtomicBool>::default();
        for &signal in TERM_SIGNALS {
            signal_hook::flag::register_conditional_shutdown(signal, 1, flag.clone())?;
            signal_hook::flag::register(signal, flag.clone())?;
        }
        Ok(flag)
    }
}

impl Progress for ProgressBar {
    fn set(&self, done: u64, total: u64) {
        self.set_length(total);
        self.set_position(done);
    }

    fn describe(&self, state: String) {
        self.set_message(state);
    }
}
