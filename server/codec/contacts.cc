#include "server/codec/contacts.h"

#include <algorithm>
#include <string>
#include <utility>

#include "muster/v1/resolver.pb.h"

namespace muster::server {

std::vector<cluster::Address> Contact::Candidates(
    const cluster::Address& listed, const Contact& ours) const {
  if (exclusive) return addresses;
  std::vector<cluster::Address> candidates = {listed};
  for (const cluster::Address& address : addresses) {
    const auto same_host = [&address](const cluster::Address& other) {
      return other.host == address.host;
    };
    if (address != listed &&
        std::none_of(ours.addresses.begin(), ours.addresses.end(), same_host)) {
      candidates.push_back(address);
    }
  }
  return candidates;
}

// A WorkerMessage and a ResolverMessage have this field under the same number.
WireMessage EncodeContacts(const std::vector<Contact>& contacts) {
  v1::ResolverMessage message;
  for (const Contact& contact : contacts) {
    v1::Contacts::Contact& out = *message.mutable_contacts()->add_contacts();
    out.set_worker(contact.worker);
    out.set_exclusive(contact.exclusive);
    for (const cluster::Address& address : contact.addresses) {
      out.add_addresses(address.ToString());
    }
  }
  return Serialize(message);
}

std::vector<Contact> DecodeContacts(const collectives::Bytes& wire,
                                    int workers) {
  v1::ResolverMessage message;
  if (!Parse(wire, wire.size(), message)) return {};
  std::vector<Contact> contacts;
  for (const v1::Contacts::Contact& in : message.contacts().contacts()) {
    if (in.worker() < 0 || in.worker() >= workers ||
        in.addresses_size() > Contact::kMostAddresses ||
        (in.exclusive() && in.addresses().empty())) {
      return {};
    }
    contacts.push_back({.worker = in.worker(), .exclusive = in.exclusive()});
    for (const std::string& text : in.addresses()) {
      absl::StatusOr<cluster::Address> address = cluster::Address::Parse(text);
      if (!address.ok()) return {};
      contacts.back().addresses.push_back(*std::move(address));
    }
  }
  return contacts;
}

void ContactBook::Add(Contact contact) {
  Entry& entry = entries_[contact.worker];
  entry.told = 0;
  if (entry.version > 0 && entry.contact == contact) return;
  entry.contact = std::move(contact);
  entry.version = ++version_;
}

std::vector<Contact> ContactBook::TakeNews(int worker) {
  std::vector<Contact> news;
  const int64_t told = std::exchange(entries_[worker].told, version_);
  if (told == version_) return news;
  for (const Entry& entry : entries_) {
    if (entry.version > told) news.push_back(entry.contact);
  }
  return news;
}

}  // namespace muster::server
