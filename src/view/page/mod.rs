//! A plan as one page that needs no network. Its script draws and searches; every figure and verdict comes from here.

mod explorer;
mod summary;

use serde::Serialize;
use serde_json::Value;

use self::explorer::Explorer;
use super::Answer;
use crate::Words;

/// Part of every page.
#[cfg(feature = "jobs")]
pub(crate) const MARK: &str = "<link rel=\"icon\" href=\"data:,\">\n<title>Memory plan</title>";

/// They share one scope.
const SCRIPTS: [&str; 9] = [
    include_str!("data.js"),
    include_str!("summary.js"),
    include_str!("curve.js"),
    include_str!("map.js"),
    include_str!("gestures.js"),
    include_str!("details.js"),
    include_str!("layers.js"),
    include_str!("search.js"),
    include_str!("main.js"),
];

#[derive(Serialize)]
struct Data<'a> {
    title: &'a str,
    subtitle: &'a str,
    summary: Value,
    curve: Value,
    #[serde(flatten)]
    explorer: Explorer<'a>,
}

/// `words` spell the settings that it advises.
pub fn render(answer: &Answer, title: &str, subtitle: &str, words: &dyn Words) -> String {
    let timeline = answer.plan.timeline();
    let (summary, curve) = (summary::summary(answer, &timeline, words), summary::curve(answer, words));
    let data = Data { title, subtitle, summary, curve, explorer: Explorer::new(&answer.plan, &timeline) };
    // With no `<` in it, no name can end the script element. The page shows names only as text.
    let data = serde_json::to_string(&data).expect("its keys are strings").replace('<', r"\u003c");
    let page = include_str!("page.html").replace("/* style */", include_str!("page.css"));
    page.replace("/* script */", &SCRIPTS.join("\n")).replacen("/* data */", &data, 1)
}
