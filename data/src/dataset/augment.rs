//! Random changes to training images.

use tenure_core::Array;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Augment {
    /// Pads each side by an eighth of the size, 4 pixels at 32, and crops the old size at a random place.
    pub crop: bool,
    /// Mirrors half of the images left to right.
    pub flip: bool,
}

impl Augment {
    /// Changes one float image of `1 x channels x height x width`; none for any other array. `black` gives the value
    /// that each channel is padded with.
    pub fn apply(self, image: &Array, black: impl Fn(usize) -> f32, seed: u64) -> Option<Array> {
        let (&[1, channels, height, width], Some(values)) = (image.shape(), image.as_floats()) else { return None };
        let mut random = fastrand::Rng::with_seed(seed);
        let [down, right] = [height, width].map(|size| {
            let margin = if self.crop { size.div_ceil(8) as i64 } else { 0 };
            random.i64(-margin..=margin) as isize
        });
        let is_mirrored = self.flip && random.bool();
        let value = |position: usize| {
            let (channel, y, x) = (position / width / height, position / width % height, position % width);
            let x = if is_mirrored { width - 1 - x } else { x };
            match (y.checked_add_signed(down), x.checked_add_signed(right)) {
                (Some(y), Some(x)) if y < height && x < width => values[(channel * height + y) * width + x],
                _ => black(channel),
            }
        };
        Some(Array::new(image.shape(), (0..channels * height * width).map(value).collect()).ok()?.cast(image.dtype()))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn variants(augment: Augment) -> BTreeSet<Vec<i32>> {
        let image = Array::new([1, 1, 1, 3], vec![1.0, 2.0, 3.0]).unwrap();
        let variant =
            |seed| augment.apply(&image, |_| -1.0, seed).unwrap().scalars().map(|it| it.to_f64() as i32).collect();
        (0..200).map(variant).collect()
    }

    #[test]
    fn a_flip_mirrors_and_a_crop_shifts_in_black() {
        assert_eq!(variants(Augment { crop: false, flip: true }), [vec![1, 2, 3], vec![3, 2, 1]].into());
        let shifted = [vec![1, 2, 3], vec![2, 3, -1], vec![-1, 1, 2], vec![-1, -1, -1]];
        assert_eq!(variants(Augment { crop: true, flip: false }), shifted.into());
    }
}
