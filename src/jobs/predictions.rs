//! From a row of class scores to the likeliest classes.

const SHOWN: usize = 5;

#[derive(Clone, Debug)]
pub struct Prediction {
    pub index: usize,
    pub label: String,
    pub probability: f64,
}

pub fn likeliest(scores: &[f32], labels: &[String]) -> Vec<Prediction> {
    let mut ranked = Vec::from_iter(probabilities(scores).into_iter().enumerate());
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let prediction =
        |(index, probability): (usize, f64)| Prediction { index, label: labels[index].clone(), probability };
    ranked.into_iter().take(SHOWN).map(prediction).collect()
}

/// The softmax, unless the model has taken it already.
fn probabilities(scores: &[f32]) -> Vec<f64> {
    let scores = || scores.iter().copied().map(f64::from);
    if scores().all(|score| score >= 0.0) && (scores().sum::<f64>() - 1.0).abs() < 1e-3 {
        return scores().collect();
    }
    let largest = scores().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores().map(|score| (score - largest).exp()).sum();
    scores().map(|score| (score - largest).exp() / total).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logits_and_probabilities_rank_alike() {
        for scores in [[0.0, 3f32.ln()], [0.25, 0.75]] {
            let best = &likeliest(&scores, &["no".into(), "yes".into()])[0];
            assert_eq!((best.index, &*best.label), (1, "yes"));
            assert!((best.probability - 0.75).abs() < 1e-6);
        }
    }
}
