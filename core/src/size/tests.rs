use super::*;

const ENDS: [(usize, usize); 2] = [(1, 23), (2, 17)];

struct Draws(u64);

impl Draws {
    fn below(&mut self, count: i64) -> i64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as i64 % count
    }

    /// A formula, and its value at each of the `points` by plain arithmetic.
    fn size(&mut self, depth: usize) -> (Size, Vec<i64>) {
        if depth == 0 {
            let (kind, number) = (self.below(3) as usize, self.below(13) - 4);
            let size = if kind < 2 { Size::dim(kind) } else { number.into() };
            return (size, points().iter().map(|point| point.get(kind).map_or(number, |&it| it as i64)).collect());
        }
        let ((left, lefts), (right, rights)) = (self.size(depth - 1), self.size(depth - 1));
        let both = |join: &dyn Fn(i64, i64) -> i64| lefts.iter().zip(&rights).map(|(&a, &b)| join(a, b)).collect();
        let divisor = self.below(6) + 1;
        match self.below(7) {
            0 => (left + right, both(&|a, b| a + b)),
            1 => (left - right, both(&|a, b| a - b)),
            2 => (left * right, both(&|a, b| a * b)),
            3 => (left.least(right), both(&i64::min)),
            4 => (left.most(right), both(&i64::max)),
            _ => (left.div_floor(divisor), both(&|a, _| a.div_euclid(divisor))),
        }
    }
}

fn points() -> Vec<[usize; 2]> {
    (ENDS[0].0..=ENDS[0].1).flat_map(|a| (ENDS[1].0..=ENDS[1].1).map(move |b| [a, b])).collect()
}

fn declared() -> Ranges {
    let range = |(name, (least, greatest)): (&str, _)| Range { name: name.into(), least, greatest };
    Ranges { dims: ["rows", "seq"].into_iter().zip(ENDS).map(range).collect(), conditions: Vec::new() }
}

#[test]
fn formulas_agree_with_plain_arithmetic() {
    let (mut draws, ranges) = (Draws(1), declared());
    for _ in 0..200 {
        let (size, values) = draws.size(3);
        for form in [&size, &ranges.simplify(&size), &Size::from_numbers(&size.to_numbers()).unwrap()] {
            assert_eq!(Vec::from_iter(points().iter().map(|point| form.at(point))), values, "{size:?}");
        }
        assert_eq!(Some(&ranges.greatest(&size)), values.iter().max(), "{size:?}");
        assert_eq!(Some(&ranges.least(&size)), values.iter().min(), "{size:?}");
    }
}

#[test]
fn a_product_divides_into_its_factors() {
    let mut draws = Draws(2);
    for _ in 0..200 {
        let (left, right) = (draws.size(2).0, draws.size(2).0);
        if right != 0.into() {
            assert_eq!((&left * &right).div_exact(&right), Some(left.clone()), "{left:?} by {right:?}");
        }
        if let Some(quotient) = left.div_exact(&right) {
            assert_eq!(quotient * right, left);
        }
    }
}

#[test]
fn the_ranges_keep_exactly_the_values_with_the_same_answers() {
    let mut draws = Draws(3);
    for _ in 0..100 {
        let chosen = draws.below(points().len() as i64) as usize;
        let mut assumptions = Assumptions { ranges: declared(), example: points()[chosen].to_vec() };
        let mut agree = vec![true; points().len()];
        for test in [Test::NotNegative, Test::Zero, Test::NotNegative] {
            let (size, values) = draws.size(2);
            let truth = |value: i64| if test == Test::Zero { value == 0 } else { value >= 0 };
            let answer = assumptions.ask(Condition { size, test });
            assert_eq!(answer, truth(values[chosen]));
            agree.iter_mut().zip(values).for_each(|(agrees, value)| *agrees &= truth(value) == answer);
        }
        assert_eq!(Vec::from_iter(points().iter().map(|point| assumptions.ranges.contains(point))), agree);
    }
}

#[test]
fn each_branch_is_met_once() {
    let (mut cover, mut regions) = (Cover::new(declared().dims), Vec::new());
    while let Some(example) = cover.gap() {
        let mut assumptions = Assumptions { ranges: declared(), example };
        if assumptions.ask(Condition::at_most(9, Size::dim(1))) {
            assumptions.ask(Condition::equal(Size::dim(0).div_floor(2) * 2, Size::dim(0)));
        }
        regions.push(assumptions.ranges.to_string());
        cover.add(&assumptions.ranges);
    }
    let expected = [
        "rows=1..23, seq=9..17, 2 * (rows // 2) != rows",
        "rows=2..22, seq=9..17, 2 * (rows // 2) == rows",
        "rows=1..23, seq=2..8",
    ];
    assert_eq!(regions, expected);
}

#[test]
fn a_damaged_size_is_refused() {
    let endless = [0, 1, 1, 1, 1, 2].repeat(100_000);
    for numbers in [&[0, 1, 1, 1, 0, 99][..], &[0, 1, 1, 1, 1, 0, 5, 0], &[0, i64::MAX], &[0, 0, 0], &endless] {
        assert_eq!(Size::from_numbers(numbers), None);
    }
}
