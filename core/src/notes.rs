//! The notes in which trained weights and artifacts keep, as JSON, what a model needs besides its tensors.

/// How photos are prepared.
pub const PREPROCESS: &str = "tenure_preprocess_v1";
/// What the classes are called.
pub const LABELS: &str = "tenure_labels_v1";
/// An artifact's inputs, with the names of their dimensions.
pub const INPUTS: &str = "tenure_inputs_v1";
/// Whether an artifact may be a classifier.
pub const CLASSIFIER: &str = "tenure_classifier_v1";
/// The fingerprint of an artifact's weights.
pub const FINGERPRINT: &str = "tenure_fingerprint_v1";
/// A language model's files, but for its weights.
pub const TEXT: &str = "tenure_text_v1";
