// The questions that a rater has visited, in order, and the position among them.

export class Trail {
  /** The questions that were passed without an answer. They come back after all the others. */
  skipped = new Set();

  constructor(indices) {
    this.indices = indices;
    this.position = indices.length;
  }

  /** Undefined at the end of the trail. */
  get current() {
    return this.indices[this.position];
  }

  get previous() {
    return this.indices[this.position - 1];
  }

  get next() {
    return this.indices[this.position + 1];
  }

  /** Move to a visited question, or else to the end, adding `index` if it is given. */
  moveTo(index) {
    if (index !== undefined && !this.indices.includes(index)) this.indices.push(index);
    this.position = index === undefined ? this.indices.length : this.indices.indexOf(index);
  }

  /** Make `index` the latest question, even if it was visited before. */
  append(index) {
    this.indices = this.indices.filter(other => other !== index);
    this.moveTo(index);
  }
}
