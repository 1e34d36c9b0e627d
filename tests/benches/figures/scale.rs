//! The figure `scale`.

use crate::Row;

pub(crate) fn measure() -> Vec<Row> {
    unimplemented!("`scale` is not built yet")
}
