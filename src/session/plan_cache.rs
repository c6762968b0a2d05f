//! Programs on disk, so that a script's next start does not plan again. A file that cannot be read or written only
//! costs that time.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Serialize;
use twox_hash::XxHash3_128;

use crate::data::write_atomically;
use crate::ir::Op;
use crate::{Bytes, Graph, Init, Program};

/// Beyond this, the files that were used least recently go.
const MOST_BYTES: Bytes = Bytes::mib(256);
/// A graph that holds more values, as one of an ONNX file may, would bring its weights into the cache.
const MOST_ELEMENTS: usize = 1 << 22;

#[derive(Clone, Debug)]
pub struct PlanCache {
    pub folder: PathBuf,
    /// Tells this build of Tenure from all others, whose plans it must not take.
    pub build: String,
}

impl PlanCache {
    /// In the user's cache folder, if the system has one.
    pub fn of_user(build: String) -> Option<Self> {
        Some(Self { folder: dirs::cache_dir()?.join("tenure").join("plans"), build })
    }

    /// The place of the program for these graphs, where `rest` is all else that decides it.
    pub(super) fn entry(&self, graphs: &[Graph], rest: impl Serialize) -> Option<Entry> {
        let question = graphs.iter().all(is_small).then(|| postcard::to_stdvec(&(&self.build, graphs, rest)))?.ok()?;
        Some(Entry(self.folder.join(format!("{:032x}.plan", XxHash3_128::oneshot(&question)))))
    }
}

pub(super) struct Entry(PathBuf);

impl Entry {
    pub fn read(&self) -> Option<Program> {
        let file = fs::read(&self.0).ok()?;
        let (content, checksum) = file.split_last_chunk()?;
        let content = (XxHash3_128::oneshot(content).to_le_bytes() == *checksum).then_some(content)?;
        _ = File::options().write(true).open(&self.0).and_then(|file| file.set_modified(SystemTime::now()));
        postcard::from_bytes(content).ok()
    }

    pub fn write(&self, program: &Program) {
        let Ok(content) = postcard::to_stdvec(program) else { return };
        let checksum = XxHash3_128::oneshot(&content).to_le_bytes();
        _ = write_atomically(&self.0, |file| file.write_all(&content).and_then(|()| file.write_all(&checksum)));
        _ = self.0.parent().map(trim);
    }
}

fn trim(folder: &Path) -> std::io::Result<()> {
    let facts = |entry: fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some((metadata.modified().ok()?, metadata.len(), entry.path()))
    };
    let (mut files, mut bytes) = (Vec::from_iter(folder.read_dir()?.flatten().filter_map(facts)), 0);
    files.sort();
    for (_, length, path) in files.into_iter().rev() {
        bytes += length;
        if bytes > MOST_BYTES.0 {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

pub(super) fn is_small(graph: &Graph) -> bool {
    let given = graph.parameters.iter().filter(|it| matches!(it.init, Init::Given(_))).map(|it| &it.ty);
    let constants = graph.nodes.iter().filter(|it| matches!(it.op, Op::Constant(_))).map(|it| &it.ty);
    given.chain(constants).map(|ty| ty.elements()).sum::<usize>() <= MOST_ELEMENTS
}
