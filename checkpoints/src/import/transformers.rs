//! Transformers' layout. It is flatshard's own, except that version 4 has a tensor for each expert.

use super::recipe::Recipe;
use super::source::Source;
use crate::hf::{ExpertNames, StoredPart};

const MIXTRAL: ExpertNames = ExpertNames { module: "block_sparse_moe", projections: ["w1", "w3", "w2"] };

pub(super) fn recipe(source: &Source<'_>, name: &str, shape: &[usize]) -> Recipe {
    for experts in [None, Some(ExpertNames::USUAL), Some(MIXTRAL)] {
        let parts = StoredPart::all_of(experts, name, shape);
        if parts.iter().any(|part| source.has(&part.name)) {
            let mut recipe = Recipe::default();
            for part in parts {
                recipe.append_all(&part.name, &part.shape);
            }
            return recipe;
        }
    }
    Recipe::whole(name, shape)
}
