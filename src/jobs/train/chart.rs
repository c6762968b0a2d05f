//! The losses as an SVG chart.

use std::io::{self, Write};

use super::history::History;

pub const OPENING: &str =
    r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 400" font-family="sans-serif" font-size="12">"#;
const LEFT: f64 = 64.0;
const TOP: f64 = 36.0;
const WIDTH: f64 = 632.0;
const HEIGHT: f64 = 320.0;
/// A longer run is drawn as means over equal stretches.
const MOST_POINTS: usize = 600;

pub fn write(file: &mut dyn Write, history: &History) -> io::Result<()> {
    let stretch = history.losses.len().div_ceil(MOST_POINTS).max(1);
    let mean = |(number, losses): (usize, &[f32])| {
        (
            (number * stretch + losses.len()) as f64,
            losses.iter().copied().map(f64::from).sum::<f64>() / losses.len() as f64,
        )
    };
    let training = Vec::from_iter(history.losses.chunks(stretch).enumerate().map(mean));
    let test =
        Vec::from_iter(history.evaluations.iter().map(|it| (it.step as f64, it.loss)).filter(|it| it.1.is_finite()));
    let highest = training.iter().chain(&test).fold(f64::MIN_POSITIVE, |highest, point| point.1.max(highest));
    let (steps, losses) = (ticks(history.losses.len().max(5) as f64), ticks(highest.max(1e-12)));
    let x = |step: f64| LEFT + WIDTH * step / steps[steps.len() - 1];
    let y = |loss: f64| TOP + HEIGHT * (1.0 - loss / losses[losses.len() - 1]);

    writeln!(file, "{OPENING}")?;
    writeln!(file, r#"<rect width="720" height="400" fill="white"/>"#)?;
    for &loss in &losses {
        writeln!(file, r#"<path d="M{LEFT} {:.1}h{WIDTH}" stroke="gainsboro"/>"#, y(loss))?;
        writeln!(
            file,
            r#"<text x="{}" y="{:.1}" text-anchor="end">{:?}</text>"#,
            LEFT - 8.0,
            y(loss) + 4.0,
            loss as f32
        )?;
    }
    for &step in &steps {
        writeln!(file, r#"<text x="{:.1}" y="{}" text-anchor="middle">{step}</text>"#, x(step), TOP + HEIGHT + 18.0)?;
    }
    writeln!(file, r#"<text x="{}" y="392" text-anchor="middle">step</text>"#, LEFT + WIDTH / 2.0)?;
    for (points, colour, name, indent) in
        [(&training, "steelblue", "training loss", 0.0), (&test, "chocolate", "test loss", 96.0)]
    {
        let path = String::from_iter(points.iter().map(|&(step, loss)| format!("{:.1},{:.1} ", x(step), y(loss))));
        if let Some(&(step, loss)) = points.last() {
            writeln!(file, r#"<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>"#)?;
            writeln!(file, r#"<circle cx="{:.1}" cy="{:.1}" r="3" fill="{colour}"/>"#, x(step), y(loss))?;
            writeln!(file, r#"<text x="{}" y="20" fill="{colour}">{name}</text>"#, LEFT + indent)?;
        }
    }
    writeln!(file, "</svg>")
}

/// Round numbers from zero to `highest` or just above.
fn ticks(highest: f64) -> Vec<f64> {
    let unit = 10f64.powf((highest / 5.0).log10().floor());
    let gap = unit * [1.0, 2.0, 5.0].into_iter().find(|factor| 6.0 * factor * unit >= highest).unwrap_or(10.0);
    (0..=(highest / gap).ceil() as usize).map(|tick| tick as f64 * gap).collect()
}
