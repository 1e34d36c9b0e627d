//! The figure `soak`.

use crate::Row;

pub(crate) fn measure() -> Vec<Row> {
    unimplemented!("`soak` is not built yet")
}
