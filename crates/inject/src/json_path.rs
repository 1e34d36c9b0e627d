//! Edits of JSON by path, where a missing parent and a null one are the same.

use serde_json::{Map, Value};

/// The place at `path`, which is made if need be.
pub(crate) fn place<'a>(root: &'a mut Value, path: &[&str]) -> &'a mut Value {
    path.iter().fold(root, |parent, key| {
        if !parent.is_object() {
            *parent = Map::new().into();
        }
        &mut parent[key]
    })
}

pub(crate) fn get<'a>(root: &'a Value, path: &[&str]) -> &'a Value {
    path.iter().fold(root, |parent, key| &parent[key])
}

/// Removes what is at `path`, and the parents that this leaves empty.
pub(crate) fn take(root: &mut Value, path: &[&str]) -> Value {
    let (Some(map), [key, rest @ ..]) = (root.as_object_mut(), path) else {
        return Value::Null;
    };
    let Some(child) = map.get_mut(*key).filter(|_| !rest.is_empty()) else {
        return map.remove(*key).unwrap_or_default();
    };
    let taken = take(child, rest);
    if !taken.is_null() && child.as_object().is_some_and(Map::is_empty) {
        map.remove(*key);
    }
    taken
}

/// Null removes. Returns what was there.
pub(crate) fn set(root: &mut Value, path: &[&str], value: Value) -> Value {
    match value {
        Value::Null => take(root, path),
        value => std::mem::replace(place(root, path), value),
    }
}

pub(crate) fn items_mut<'a>(parent: &'a mut Value, key: &str) -> &'a mut [Value] {
    (parent.get_mut(key).and_then(Value::as_array_mut)).map_or(&mut [], Vec::as_mut_slice)
}

/// The containers and init containers of a pod's spec.
pub(crate) fn containers_mut(pod: &mut Value) -> impl Iterator<Item = &mut Value> {
    let fields = pod.as_object_mut().into_iter().flatten();
    let lists = fields.filter(|(key, _)| matches!(key.as_str(), "containers" | "initContainers"));
    lists.filter_map(|(_, list)| list.as_array_mut()).flatten()
}

/// Ours go first, so that what a user appends later does not change their order.
pub(crate) fn prepend(parent: &mut Value, key: &str, mut items: Vec<Value>) {
    items.extend(items_mut(parent, key).iter_mut().map(Value::take));
    set(parent, &[key], items.into());
}

pub(crate) fn remove_named(parent: &mut Value, key: &str, names: &[&str]) -> Vec<Value> {
    remove_items(parent, key, |item| {
        names.iter().any(|name| item["name"] == *name)
    })
}

/// Removes the list's items that match, and the list if that empties it.
pub(crate) fn remove_items(
    parent: &mut Value,
    key: &str,
    matches: impl Fn(&Value) -> bool,
) -> Vec<Value> {
    let Some(items) = parent.get_mut(key).and_then(Value::as_array_mut) else {
        return Vec::new();
    };
    let removed = Vec::from_iter(items.extract_if(.., |item| matches(item)));
    if items.is_empty() && !removed.is_empty() {
        take(parent, &[key]);
    }
    removed
}
