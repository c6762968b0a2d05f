//! Packs blocks as Tenure packs its arena: `cargo run --release --example pack -- FILE.csv`.
//!
//! The file has the columns `id`, `lower`, `upper` and `size`; a block is live from `lower` up to but not including
//! `upper`. Its rows are printed with an `offset` column, and the height against the lower bound goes to stderr.

use std::process::ExitCode;

use tenure::plan::{Span, pack, peak};

#[derive(serde::Deserialize, serde::Serialize)]
struct Block {
    id: String,
    lower: u32,
    upper: u32,
    size: u64,
    #[serde(skip_deserializing)]
    offset: u64,
}

fn run() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args_os().nth(1).ok_or("give a CSV file with the columns id,lower,upper,size")?;
    let mut reader = csv::ReaderBuilder::new().trim(csv::Trim::All).from_path(path)?;
    let rows: Vec<Block> = reader.deserialize().collect::<Result<_, _>>()?;
    if let Some(row) = rows.iter().find(|row| row.lower >= row.upper || row.size >= 1 << 40) {
        return Err(format!("block {} needs `lower` below `upper`, and a size below 2^40", row.id).into());
    }
    let span = |row: &Block| Span { first: row.lower as usize, last: row.upper as usize - 1 };
    let blocks = Vec::from_iter(rows.iter().map(|row| (span(row), row.size)));
    let offsets = pack(&blocks, u64::MAX);

    let height = offsets.iter().zip(&rows).map(|(offset, row)| offset + row.size).max().unwrap_or(0);
    eprintln!("height {height}, lower bound {}", peak(blocks.into_iter()));
    let mut writer = csv::Writer::from_writer(std::io::stdout());
    rows.into_iter().zip(offsets).try_for_each(|(row, offset)| writer.serialize(Block { offset, ..row }))?;
    Ok(writer.flush()?)
}

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
