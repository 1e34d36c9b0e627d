//! The figure `footprint`.

use crate::Row;

pub(crate) fn measure() -> Vec<Row> {
    unimplemented!("`footprint` is not built yet")
}
