//! What the names of tensors and steps say: `layer1.0.conv1 (backward)` is of `layer1.0.conv1`, within `layer1.0`.

use crate::plan::GRADIENT_PREFIX;

/// Deeper layers lie side by side.
const MOST_LEVELS: usize = 32;

/// Without what the compiler adds to it.
pub fn stem(name: &str) -> &str {
    let mut stem = name.strip_prefix(GRADIENT_PREFIX).unwrap_or(name);
    while let Some(shorter) = ["(backward)", "(recomputed)"].iter().find_map(|pass| stem.strip_suffix(pass)) {
        stem = shorter.trim_end();
    }
    stem
}

/// What lies in no layer has at most the number of its node, as `%12`.
pub fn is_unnamed(name: &str) -> bool {
    let stem = stem(name);
    stem.is_empty() || stem.strip_prefix('%').is_some_and(|number| number.parse::<usize>().is_ok())
}

/// For people, who know no node by its number.
pub fn shown(name: &str) -> String {
    if is_unnamed(name) {
        format!("(unnamed) {}", name[stem(name).len()..].trim()).trim_end().into()
    } else {
        name.into()
    }
}

/// The layer that this one lies within. ONNX's exporters separate them with slashes.
pub fn parent(name: &str) -> Option<&str> {
    // A call outside any module is named by its line, as `relu at net.py:12`.
    let path = name.split_once(" at ").map_or(name, |(call, _)| call);
    let separators = path.match_indices(if path.contains('/') { '/' } else { '.' });
    separators.take(MOST_LEVELS).last().map(|(end, _)| &name[..end]).filter(|parent| !parent.is_empty())
}

/// The layer, and then those around it.
pub fn outwards(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| parent(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_nest_as_their_sources_write_them() {
        let path = |name| Vec::from_iter(outwards(stem(name)));
        assert_eq!(path("layer1.0.conv1 (backward) (recomputed)"), ["layer1.0.conv1", "layer1.0", "layer1"]);
        assert_eq!(path("gradient:fc.bias"), ["fc.bias", "fc"]);
        assert_eq!(path("/body/conv/Conv_output_0"), ["/body/conv/Conv_output_0", "/body/conv", "/body"]);
        assert_eq!(path("relu at net.py:12"), ["relu at net.py:12"]);
        assert_eq!(outwards(&"a.".repeat(100_000)).count(), 1 + MOST_LEVELS);
    }

    #[test]
    fn the_number_of_a_node_is_not_shown() {
        let names = ["%2286", "%7 (recomputed)", "(backward)", "%share"].map(shown);
        assert_eq!(names, ["(unnamed)", "(unnamed) (recomputed)", "(unnamed) (backward)", "%share"]);
    }
}
