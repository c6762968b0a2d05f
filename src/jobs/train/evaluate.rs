//! The loss and accuracy over the test samples.

use super::batches::Batches;
use super::history::Evaluation;
use crate::failure::{Failure, Result};
use crate::{Array, Executor};

pub fn evaluate(executor: &mut Executor, batches: &Batches<'_>, step: usize) -> Result<Evaluation> {
    let (mut loss, mut hits, mut count) = (0.0, 0, 0);
    batches.for_each(0..batches.per_epoch(), |batch| {
        let (_, output) = executor
            .run(&batch[..1])?
            .into_iter()
            .next()
            .ok_or_else(|| Failure::unsuitable("the model has no output"))?;
        for (own_loss, is_hit) in scores(&output, &batch[1].1)? {
            (loss, hits, count) = (loss + own_loss, hits + usize::from(is_hit), count + 1);
        }
        Ok(())
    })?;
    let has_labels = !batches.samples.targets.dtype().is_float();
    Ok(Evaluation { step, loss: loss / count as f64, accuracy: has_labels.then(|| hits as f64 / count as f64) })
}

/// For each target, its loss and whether its class has the highest score.
fn scores(output: &Array, targets: &Array) -> Result<Vec<(f64, bool)>> {
    let values = Vec::from_iter(output.scalars().map(|value| value.to_f64()));
    let Some(labels) = targets.as_ints() else {
        if output.shape() != targets.shape() {
            return Err(Failure::unsuitable(format!("the test targets are {}, not {}", targets.ty(), output.ty())));
        }
        return Ok(values.iter().zip(targets.scalars()).map(|(a, b)| ((a - b.to_f64()).powi(2), false)).collect());
    };
    let (classes, places) = (output.shape()[1], labels.len() / targets.shape()[0]);
    if labels.len() * classes != values.len() {
        return Err(Failure::unsuitable(format!("the test labels are {}, for {}", targets.ty(), output.ty())));
    }
    let score = |(position, &label): (usize, &i64)| {
        let of = |class: usize| values[(position / places * classes + class) * places + position % places];
        let best = (0..classes).fold(0, |best, class| if of(class) > of(best) { class } else { best });
        let total: f64 = (0..classes).map(|class| (of(class) - of(best)).exp()).sum();
        (total.ln() + of(best) - of(label as usize), best as i64 == label && total.is_finite())
    };
    Ok(labels.iter().enumerate().map(score).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_get_cross_entropy_and_values_the_squared_error() {
        let output = Array::new([2, 2], vec![0.0, 3f32.ln(), 0.0, 3f32.ln()]).unwrap();
        let rounded = |targets| {
            Vec::from_iter(scores(&output, &targets).unwrap().into_iter().map(|it| ((1e3 * it.0).round(), it.1)))
        };
        assert_eq!(rounded(Array::from_ints([2], vec![1, 0]).unwrap()), [(288.0, true), (1386.0, false)]);
        assert_eq!(rounded(Array::new([2, 2], vec![2.0; 4]).unwrap())[0], (4000.0, false));
    }
}
