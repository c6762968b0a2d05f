use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tenure_core::{Diagnosis, Explain, Remedy};

/// Readers of a folder of Parquet files skip what starts with an underscore.
const UNFINISHED: &str = "_tenure-unfinished-";

#[derive(Debug, thiserror::Error)]
#[error("{}", self.diagnosis())]
pub struct FileError {
    verb: &'static str,
    pub path: PathBuf,
    pub cause: String,
    pub remedies: Vec<Remedy>,
}

impl FileError {
    pub(crate) fn new(verb: &'static str, path: &Path, cause: impl ToString) -> Self {
        Self { verb, path: path.into(), cause: cause.to_string(), remedies: Vec::new() }
    }

    pub(crate) fn trying(self, remedies: impl Into<Vec<Remedy>>) -> Self {
        Self { remedies: remedies.into(), ..self }
    }
}

impl Explain for FileError {
    fn diagnosis(&self) -> Diagnosis {
        let problem = format!("cannot {} `{}`: {}", self.verb, self.path.display(), self.cause);
        Diagnosis::new(problem).trying(self.remedies.clone())
    }
}

/// Reads a whole file and parses it.
pub(crate) fn read_with<T>(path: &Path, parse: impl FnOnce(Vec<u8>) -> Result<T, String>) -> Result<T, FileError> {
    let parsed = std::fs::read(path).map_err(|error| error.to_string()).and_then(parse);
    parsed.map_err(|cause| FileError::new("read", path, cause))
}

/// The text of a file in UTF-8, or in UTF-16 with a byte-order mark, as PowerShell redirects output.
pub fn read_text(path: &Path) -> Result<String, FileError> {
    read_with(path, |bytes| Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned()))
}

/// The system's own words for this slip are "File exists" and "Not a directory".
pub(crate) fn refuse_file(folder: &Path) -> io::Result<()> {
    if folder.is_file() {
        return Err(io::Error::other(format!(
            "`{}` is a file, and a folder is needed; give another",
            folder.display()
        )));
    }
    Ok(())
}

pub(crate) fn make_folder(folder: &Path) -> io::Result<()> {
    refuse_file(folder).and_then(|()| std::fs::create_dir_all(folder))
}

/// Writes a file, and makes its folder. The file is either complete or as it was before. An error of `write` that
/// holds a [`Diagnosis`] keeps its remedies.
pub fn write_atomically(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), FileError> {
    let attempt = || {
        let folder = path.parent().unwrap_or(path);
        make_folder(folder)?;
        // Created as any other file is, since a temporary one would be private to its owner.
        let file =
            tempfile::Builder::new().prefix(UNFINISHED).make_in(folder, |path| std::fs::File::create_new(path))?;
        if let Ok(earlier) = path.metadata() {
            file.as_file().set_permissions(earlier.permissions())?;
        }
        let mut writer = BufWriter::new(file.as_file());
        write(&mut writer)?;
        writer.into_inner()?.sync_all()?;
        file.persist(path).map(drop).map_err(io::Error::from)
    };
    attempt().map_err(|error| {
        let Diagnosis { problem, remedies } = error.downcast().unwrap_or_else(Diagnosis::new);
        FileError::new("write", path, problem).trying(remedies)
    })
}

/// Makes the folder, and removes from it what [`write_atomically`] was writing when its process was killed.
pub fn prepare_folder(folder: &Path) -> Result<(), FileError> {
    let attempt = || {
        make_folder(folder)?;
        for entry in folder.read_dir()? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(UNFINISHED) {
                std::fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    };
    attempt().map_err(|error: io::Error| FileError::new("prepare", folder, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("result");
        write_atomically(&path, |file| file.write_all(b"old")).unwrap();
        let failed = write_atomically(&path, |file| file.write_all(b"new").and(Err(io::Error::other("disk full"))));
        assert!(failed.unwrap_err().to_string().ends_with("disk full"));
        assert_eq!(std::fs::read(&path).unwrap(), b"old");
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);
    }
}
