//! Tables and progress bars. A bar is drawn only on a terminal, and goes when it is dropped.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Indented lines with aligned columns.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>, right_aligned: [bool; N]) -> Vec<String> {
    let rows = Vec::from_iter(rows);
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cell = |column: usize| match (&row[column], widths[column]) {
            (text, width) if right_aligned[column] => format!("  {text:>width$}"),
            (text, width) => format!("  {text:<width$}"),
        };
        String::from_iter((0..N).map(cell)).trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

pub fn counter(message: &str, total: usize) -> ProgressBar {
    let bar = styled("{spinner} {msg} {wide_bar} {pos}/{len}, {elapsed}", message);
    bar.set_length(total as u64);
    bar
}

/// Shows how many of all are done.
pub fn progress(bar: &ProgressBar) -> impl Fn(usize, usize) {
    |done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    }
}

pub fn photo_counter(total: usize) -> ProgressBar {
    let bar = styled("{spinner} {msg} {wide_bar} {pos}/{len}, {per_sec:1}, {eta} left", "embedding");
    bar.set_length(total as u64);
    bar
}

pub fn download(message: &str) -> ProgressBar {
    styled("{spinner} {msg} {wide_bar} {bytes}/{total_bytes}, {eta} left", message)
}

pub fn spinner(message: &str) -> ProgressBar {
    styled("{spinner} {msg}, {elapsed}", message)
}

fn styled(template: &str, message: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = ProgressBar::new(0).with_style(style).with_message(message.to_owned());
    bar.enable_steady_tick(Duration::from_millis(200));
    bar.with_finish(ProgressFinish::AndClear)
}
