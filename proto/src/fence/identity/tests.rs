use super::{
    Identity::{Mismatch, Unverified, Verified},
    Observation::*,
    *,
};

const A: &str = "4c4c4544-0042-3510-8056-b7c04f385432";
const B: &str = "4c4c4544-0042-3510-8057-b7c04f385432";
const PLACEHOLDER: &str = "03000200-0400-0500-0006-000700080009";

fn uuid(text: &str) -> SystemUuid {
    SystemUuid::parse(text).unwrap()
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

#[test]
fn a_uuid_is_its_nodes_in_each_byte_order_and_spelling() {
    let nodes = [("a", uuid(A)), ("b", uuid(B))];
    for reported in [
        A,
        "4C4C4544004235108056B7C04F385432",
        "44454c4c-4200-1035-8056-b7c04f385432",
        "3254384f-c0b7-5680-1035-420044454c4c",
    ] {
        assert_eq!(uuid(reported).observed_for("a", nodes), OwnUuid);
        assert_eq!(uuid(reported).observed_for("b", nodes), UuidOf("a".into()));
    }
    assert_eq!(uuid(A).to_string(), A);
    assert_eq!(SystemUuid::parse("4c4c"), None);
}

#[test]
fn a_placeholder_a_duplicate_or_a_strangers_uuid_says_nothing() {
    let zero = "0".repeat(32);
    for (reported, own, other) in [
        (PLACEHOLDER, PLACEHOLDER, B),
        ("00020003-0004-0005-0006-000700080009", A, PLACEHOLDER),
        (&zero, &zero, B),
        (A, A, A),
        (A, B, PLACEHOLDER),
    ] {
        let seen = uuid(reported).observed_for("a", [("a", uuid(own)), ("b", uuid(other))]);
        assert_eq!(seen, UnknownUuid(uuid(reported)), "{reported}");
    }
}

#[test]
fn observations_add_up_as_the_manual_says_and_survive_storage() {
    let key = DeviceKey::new("uid", "address");
    let (other, unknown) = (UuidOf("b".into()), UnknownUuid(uuid(A)));
    let wrong = WrongMachine("b went down".into());
    for (observations, identity) in [
        (vec![&OnWhileAlive], Unverified),
        (vec![&OwnUuid], Verified),
        (vec![&OwnUuid, &unknown], Unverified),
        (vec![&Vouched, &unknown], Verified),
        (vec![&Vouched, &other], Mismatch),
        (vec![&other, &Vouched], Mismatch),
        (vec![&Vouched, &other, &unknown], Unverified),
        (vec![&other, &OwnUuid], Verified),
        (vec![&OwnUuid, &wrong, &OwnUuid, &OnWhileAlive], Mismatch),
        (vec![&wrong, &Vouched], Verified),
        (vec![&OwnUuid, &OffWhileAlive, &OwnUuid], Mismatch),
        (vec![&OwnUuid, &OffWhileAlive, &OnWhileAlive], Verified),
        (vec![&Vouched, &OffWhileAlive, &OnWhileAlive], Unverified),
    ] {
        let mut identities = Identities::default();
        for observation in &observations {
            identities.observe("a", key, observation);
            let once = identities.clone();
            identities.observe("a", key, observation);
            assert_eq!(identities, once);
            identities = serde_json::from_value(serde_json::json!(identities)).unwrap();
        }
        assert_eq!(identities.of(key), identity, "{observations:?}");
        assert_eq!(identities.of(DeviceKey::new("uid", "new")), Unverified);
        assert_eq!(identities.of(DeviceKey::new("new", "address")), Unverified);
    }
}

#[test]
fn a_power_cycle_verifies_only_with_a_new_boot_in_time() {
    let key = DeviceKey::new("uid", "address");
    let cycled = PowerCycled {
        boot_id: "old".into(),
        at: at(0),
    };
    for (boot, second, identity) in [
        (Some("new"), 899, Verified),
        (Some("new"), 900, Unverified),
        (Some("old"), 1, Unverified),
        (None, 1, Unverified),
    ] {
        let mut identities = Identities::default();
        identities.observe("a", key, &cycled);
        identities.observe_boots(|_| boot, Duration::from_secs(900), at(second));
        assert_eq!(identities.of(key), identity, "{boot:?} at {second}");
    }
}

#[test]
fn a_list_that_is_off_by_one_row_stays_small_and_leaves_room_for_a_jobs_finding() {
    let keys = Vec::from_iter((0..5000).map(|it| DeviceKey::new("uid", &it.to_string())));
    let mut identities = Identities::default();
    for key in &keys {
        identities.observe("a", *key, &OwnUuid);
        identities.observe("a", *key, &UuidOf("b".into()));
    }
    assert!(keys.iter().all(|key| identities.of(*key) != Verified));
    assert!(serde_json::json!(identities).to_string().len() < 50_000);
    identities.observe("a", keys[4999], &WrongMachine("b went down".into()));
    identities.prune([keys[4999]]);
    assert_eq!(identities.of(keys[4999]), Mismatch);
    assert_eq!(identities.mismatches.len(), 1);
}

#[test]
fn a_key_is_the_same_in_every_release() {
    assert_eq!(DeviceKey::new("uid", "address").to_string(), "46e68c317c59");
}
