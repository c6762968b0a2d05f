//! What a classifier's classes are called.

/// The names of the 1,000 classes of ILSVRC 2012, which are WordNet's.
pub fn imagenet_labels() -> Vec<&'static str> {
    include_str!("imagenet_labels.txt").lines().collect()
}

/// The model's own, or else ImageNet's, if they are as many as its classes. Otherwise the classes are numbered.
pub fn labels_for(classes: usize, own: Option<Vec<String>>) -> Vec<String> {
    let named = own.unwrap_or_else(|| imagenet_labels().into_iter().map(String::from).collect());
    if named.len() == classes { named } else { (0..classes).map(|index| format!("class {index}")).collect() }
}
