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
